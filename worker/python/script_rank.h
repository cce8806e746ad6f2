#pragma once

#include "worker/python/progress.h"
#include "worker/python/rendezvous.h"
#include "worker/python/script_task.h"
#include "worker/train/training.h"
#include "worker/trainer/process.h"

namespace lockstep {

// A ScriptRank makes a Python process one rank of a job, and holds the run that its script has open. The
// script calls the engine through guarded() or together(), which end the process on a failure that Python
// can't handle.
class ScriptRank {
 public:
  // `flush` writes out what Python has buffered, before the process ends.
  ScriptRank(const Configuration& configuration, int stack_signal, std::function<void()> flush);

  const Job& job() const { return job_; }
  ProgressMonitor& progress() { return progress_; }

  // Runs `work`. If it finds that a rank is lost, a survivor saves and the process ends.
  void guarded(const std::function<void()>& work);
  // Runs `work`, which all ranks do together. Also ends the process if that fails on this rank alone, since
  // the others then wait where no rendezvous reaches them.
  void together(const std::function<void()>& work);

  // Waits for all ranks, and returns their arrivals. A kIdle rank may get those of the others' kCollective,
  // and must then make that call too. Ends the job if a rank has failed or is in another call. Collective.
  std::vector<Arrival> meet(const Arrival& local);
  // Reports this rank's failure, and has the last finished step saved. The other ranks then exit.
  void fail(ExitCode code, const std::string& message);

  // Opens a run and loads its state. Returns the exit code if it is finished already. Collective.
  std::optional<ExitCode> open_run(const Configuration& configuration, const Script& script);
  // These three throw unless a run is open. The script may use the last two while open_run() evaluates.
  TrainingLoop& loop() const;
  const Run& opened_run() const;
  ScriptTask& task() const { return dynamic_cast<ScriptTask&>(opened_run().task()); }
  // Saves the last finished step of a run whose loop every rank has left by an exception. Collective.
  void save_unfinished_run();
  void close_run();
  // Ends MPI. Collective.
  void leave();

 private:
  bool has_lost_a_rank() const;
  void report_mismatch(const std::vector<Arrival>& arrivals) const;
  [[noreturn]] void exit(int code) const;

  std::function<void()> flush_;
  Registry registry_;
  RankProcess process_;
  ProgressMonitor progress_;
  Job job_;
  // The ranks meet on a communicator of their own, since each may have sent another number of buckets.
  std::unique_ptr<Communicator> control_;
  std::vector<std::string> host_names_;
  std::unique_ptr<Training> training_;
  bool is_open_ = false;
};

}  // namespace lockstep
