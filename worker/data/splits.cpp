#include "worker/data/splits.h"

#include "loader/hold_out.h"

namespace lockstep {

Datasets open_splits(const SplitSettings& settings, const OpenSplit& open) {
  Datasets datasets;
  for (const Split split : {Split::kTrain, Split::kEval}) {
    if (!(split == Split::kTrain ? settings.train : settings.eval)) continue;
    datasets[split] = settings.held_out > 0
                          ? hold_out(open(Split::kTrain, split), split, settings.held_out, settings.seed)
                          : open(split, split);
  }
  return datasets;
}

}  // namespace lockstep
