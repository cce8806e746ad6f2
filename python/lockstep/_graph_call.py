"""Makes the command with which the trainer runs a call's model as an exported graph."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lockstep._conventions import scalars_in
from lockstep._data import Data, path_settings, python_data, store, stored_data
from lockstep._devices import release_memory
from lockstep._dropped import REMEDY, refuse_changed_state, refuse_hooks
from lockstep._errors import ExportError
from lockstep._export import COUPLED
from lockstep._export_cache import archive_in, graph_key
from lockstep._export_spec import ExportSpec, export_spec_of, prediction_spec
from lockstep._fingerprints import digest_of
from lockstep._folders import SOURCE_FILE, has_run
from lockstep._launch import ask_trainer, flags_of, program
from lockstep._loading.graph_worker import GraphWorker
from lockstep._loading.server import new_address, serving
from lockstep._lora import with_unit_alpha
from lockstep._precision import expected_autocast
from lockstep._predictions import predictions_in
from lockstep._recipe import Recipe
from lockstep._samples import is_path
from lockstep._serve import SERVER_VARIABLE
from lockstep._trainable import in_mode, keeping_state, leaving_no_trace, with_rows
from lockstep._transformers import as_reference, left_in_evaluation_mode
from lockstep._trust import metrics_use_the_model


class GraphCall:
    engine = "graph"
    release_memory = staticmethod(release_memory)

    def __init__(self, recipe: Recipe, settings: Mapping[str, Any], is_local: bool, is_chosen: bool) -> None:
        """Unless a graph `is_chosen` by the user, anything that it could only warn of raises ExportError."""
        self.recipe, self.model, self.source, self.is_chosen = recipe, recipe.model, recipe.source, is_chosen
        self.predicts = self.source.train is None
        splits = (self.source.eval, None) if self.predicts else (self.source.train, self.source.eval)
        self.from_files = is_path(splits[0])
        self.address = new_address() if is_local and not self.from_files else None
        defaults: dict[str, Any] = {"model": "model.pt2"}
        if self.from_files:
            defaults |= path_settings(self.model, *splits)
        else:
            defaults |= {"data_source": f"{SOURCE_FILE}:load", "python": sys.executable}
        if settings.get("compile"):
            defaults |= {"python": sys.executable}
        self.settings = {
            name: value for name, value in (defaults | dict(settings)).items() if name != "engine"
        }

    @contextlib.contextmanager
    def preparing(self, scratch: Path) -> Iterator[None]:
        """Takes the data, and has the model in the form that is exported until the block ends."""
        with contextlib.ExitStack() as stack:
            if self.predicts:
                stack.enter_context(frozen(self.model))
            stack.enter_context(as_reference(self.model))
            if "lora_alpha" in self.settings:
                stack.enter_context(with_unit_alpha(self.model))
            if not self.is_chosen:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("error", COUPLED[:10])
            vars(self).pop("key", None)  # A second attempt has the model on another device.
            self.data = self.take_data(scratch)
            self.has_evaluation = self.data.has_evaluation
            self.data_digests = (self.data.digest, self.data.collator_digest)
            with keeping_state(self.model):
                self.spec = self.export_spec()
            with keeping_state(self.model):
                self.data.add_shapes_to(self.spec)
            yield

    def take_data(self, scratch: Path) -> Data:
        if self.from_files:
            return stored_data(self.settings, scratch, self.predicts)
        ask_trainer("--print_config", *flags_of(self.settings))  # This refuses a wrong setting at once.
        sizes = (self.settings.get("batch_size"), self.settings.get("global_batch_size"))
        return python_data(self.source, self.model, one_by_one=1 in sizes)

    def export_spec(self) -> ExportSpec:
        if self.predicts:
            return prediction_spec(self.model, self.data.first_batch)
        return export_spec_of(
            self.model, self.data.first_batch, self.recipe.loss, self.settings.get("task"), self.from_files
        )

    @functools.cached_property
    def key(self) -> str:
        """Returns a key that changes whenever the graphs would."""
        with keeping_state(self.model):
            return graph_key(self.spec)

    def mark(self) -> Any:
        """Returns what tells this call from others, apart from its weights and its data's digests."""
        return self.key, digest_of(self.spec.examples.batch)

    def refuse_what_it_would_drop(self) -> None:
        module, examples = self.spec.module, self.spec.examples
        if self.data.first_batch.left_out:
            raise ExportError(
                f"a graph would not pass '{self.data.first_batch.left_out[0]}' on to forward; {REMEDY}"
            )
        if self.predicts:
            return
        if metrics_use_the_model(self.recipe):
            raise ExportError(f"metrics use the model, which a graph would leave untrained there; {REMEDY}")
        refuse_hooks(module)
        refuse_changed_state(module, examples.short or examples.batch)
        with keeping_state(self.model), in_mode(module, training=True), leaving_no_trace(module):
            batch = with_rows(examples.short or examples.batch, 2)
            output = module.call_model(batch)
            scalars, has_own_loss = (
                scalars_in(output),
                module.lockstep_loss is None and module(*batch)[0].dim() == 0,
            )
        is_named = isinstance(output, Mapping) and "loss" in output
        if self.recipe.loss is None and scalars and not (has_own_loss and (len(scalars) == 1 or is_named)):
            raise ExportError(
                f"a graph trains only on a scalar that is the first output, or is named 'loss'; {REMEDY}"
            )
        if self.source.metrics is not None and isinstance(predictions_in(output), Mapping | tuple | list):
            raise ExportError(f"a graph would give metrics only the first of the model's outputs; {REMEDY}")

    def archive(self, folder: Path) -> Path:
        resumes, fit_folder = has_run(folder), folder / "fit"
        if not resumes:
            self.refuse_what_it_would_drop()
        key, weights = self.key, digest_of(self.model.state_dict().values())
        with keeping_state(self.model):
            # A run from before modules kept their evaluation mode has trained Transformers' with their
            # dropout.
            if (
                resumes
                and not any(fit_folder.glob(f"model-{key[:12]}-*"))
                and (parts := left_in_evaluation_mode(self.model))
            ):
                for part in parts.values():
                    part.train()
                key = graph_key(self.spec)
            autocast = expected_autocast(self.model, self.settings)
            return archive_in(
                fit_folder, self.spec, key, weights, autocast, resumes=resumes, trains=not self.predicts
            )

    def command(self, folder: Path) -> list[str]:
        """Returns trainrun's last options, and the program with its flags."""
        settings = (
            {"task": self.spec.task} | self.settings | {"model": self.archive(folder), "model_dir": folder}
        )
        if self.from_files:
            return [program("trainer"), *flags_of(settings)]
        if self.address is None:
            store(self.source, folder / "fit")
        settings["data_source"] = f"{folder / 'fit' / SOURCE_FILE}:load"
        home = Path(__file__).parents[1]
        search_path = [str(home)] * (home.name != "site-packages") + os.environ.get("PYTHONPATH", "").split(
            os.pathsep
        )
        variable = "PYTHONPATH=" + os.pathsep.join(dict.fromkeys(filter(None, search_path)))
        server = f"{SERVER_VARIABLE}={self.address or ''}"
        return ["-x", variable, "-x", server, program("trainer"), *flags_of(settings)]

    def serving(self) -> contextlib.AbstractContextManager[None]:
        return serving(self.address, self.source, GraphWorker) if self.address else contextlib.nullcontext()


@contextlib.contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Freezes all weights for a while, so that the trainer keeps their stored type and makes no gradients."""
    trained = [p for p in model.parameters() if p.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True
