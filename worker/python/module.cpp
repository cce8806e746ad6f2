// This file makes the engine the extension module that python/lockstep/_engine.py loads. No other file
// includes Python.h. Every call that may wait releases Python's lock, which autograd's hooks need too.

#include <ATen/ops/empty.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/events.h"
#include "loader/hold_out.h"
#include "proto/command_line.h"
#include "proto/members.h"
#include "worker/device/cuda.h"
#include "worker/python/data_workers.h"
#include "worker/python/script_rank.h"
#include "worker/rank/differing.h"
#include "worker/tasks/settings.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

namespace py = pybind11;
// The rank is never destroyed, since a collective that was cut short may still use its buffers.
using RankClass = py::class_<ScriptRank, std::unique_ptr<ScriptRank, py::nodelete>>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

py::object python_errors(const char* name) { return py::module_::import("lockstep._errors").attr(name); }

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param): pybind11's type
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const py::object type =
        python_errors(dynamic_cast<const AgreedError*>(&error) != nullptr ? "AgreedError" : "TrainingError");
    // A message may quote a path that is not UTF-8.
    const py::object text = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(type, type(text, static_cast<int>(error.code())));
  } catch (...) {
    torch::translate_exception_to_python(thrown);
  }
}

// Calls a method of the Python object, and turns its exception into an error that the engine can report.
template <typename Result, typename... Args>
Result call(const py::object& object, const char* method, const Args&... args) {
  const py::gil_scoped_acquire locked;
  try {
    return object.attr(method)(args...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    const auto [code, text] = python_errors("describe")(error.value()).cast<std::pair<int, std::string>>();
    throw TracedError(static_cast<ExitCode>(code), text);
  }
}

// The engine may copy and drop the result without Python's lock.
std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* held) {
            const py::gil_scoped_acquire locked;
            delete held;
          }};
}

using TensorPairs = std::vector<std::pair<std::string, at::Tensor>>;

ScriptState state_of(const py::object& given) {
  ScriptState state;
  state.must_agree = given.attr("must_agree").cast<bool>();
  state.save = [object = share(given)] {
    auto [json, tensors] = call<std::pair<std::string, TensorPairs>>(*object, "encoded");
    StateDict saved{{}, std::move(json)};
    for (const auto& [name, tensor] : tensors) saved.tensors.push_back({name, tensor.variable_data()});
    return saved;
  };
  state.load = [object = share(given)](const StateDict& stored) {
    std::map<std::string, at::Tensor> tensors;
    for (const auto& [name, tensor] : stored.tensors) tensors[name] = tensor;
    call<void>(*object, "load", stored.json, tensors);
  };
  return state;
}

ModuleSpec module_of(const py::object& learner) {
  ModuleSpec module{.prefix = learner.attr("prefix").cast<std::string>(),
                    .settings = learner.attr("settings").cast<Configuration>(),
                    .has_torch_optimizer = learner.attr("has_torch_optimizer").cast<bool>()};
  for (auto& [names, by_member] :
       learner.attr("trained").cast<std::vector<std::pair<std::vector<std::string>, Tensors>>>())
    module.parameters.push_back({std::move(names), std::move(by_member)});
  module.external = [object = share(learner)](int member) {
    std::vector<ExternalTensor> tensors;
    for (const auto& [name, tensor, is_frozen] :
         call<std::vector<std::tuple<std::string, at::Tensor, bool>>>(*object, "external", member))
      tensors.push_back({{name, tensor.variable_data()}, is_frozen});
    return tensors;
  };
  return module;
}

// An exception in end_step() or evaluate() stays one of Python's, since the ranks meet in those.
Script script_of(const py::object& training) {
  Script script{.has_metrics = training.attr("has_metrics").cast<bool>()};
  for (const py::handle learner : training.attr("learners"))
    script.modules.push_back(module_of(learner.cast<py::object>()));
  for (const auto [name, state] : training.attr("states").cast<py::dict>())
    script.states[name.cast<std::string>()] = state_of(state.cast<py::object>());
  const auto object = share(training);
  script.describe_data = [object](bool same_samples) {
    return call<std::vector<Script::Data>>(*object, "describe_data", same_samples);
  };
  script.undo_step = [object] { call<void>(*object, "undo_step"); };
  script.end_step = [object](ControlFlags local) {
    const py::gil_scoped_acquire locked;
    const auto [stop, save, ends_run] =
        object->attr("agree_on_next_step")(local.stop, local.save).cast<std::array<bool, 3>>();
    return Script::StepEnd{{stop, save}, ends_run};
  };
  script.evaluate = [object](std::int64_t samples, bool is_trial) {
    const py::gil_scoped_acquire locked;
    return object->attr("evaluate")(samples, is_trial).cast<std::optional<std::vector<Script::Scores>>>();
  };
  return script;
}

// Returns a method for Python that runs `work` through `guard`, which is ScriptRank's guarded() or
// together().
template <typename Result, typename... Args>
auto through(void (ScriptRank::*guard)(const std::function<void()>&), Result (*work)(ScriptRank&, Args...)) {
  return [guard, work](ScriptRank& rank, Args... args) {
    const py::gil_scoped_release unlocked;
    if constexpr (std::is_void_v<Result>) {
      (rank.*guard)([&] { work(rank, args...); });
    } else {
      Result result{};
      (rank.*guard)([&] { result = work(rank, args...); });
      return result;
    }
  };
}

template <typename Work>
auto guarded(Work work) {
  return through(&ScriptRank::guarded, +work);
}

template <typename Work>
auto in_step(Work work) {
  return through(&ScriptRank::together, +work);
}

Communicator& communicator_for(ScriptRank& rank, const at::Tensor& tensor) {
  return tensor.is_cpu() ? rank.job().rank.host : rank.job().rank.peers;
}

// Runs a collective on a contiguous tensor, in place.
void run_collective(ScriptRank& rank, const at::Tensor& tensor,
                    const std::function<void(Communicator&, Buffer, Stream)>& start) {
  Stream stream = tensor.is_cpu() ? nullptr : rank.job().rank.device.stream();
  start(communicator_for(rank, tensor), buffer_of(tensor), stream);
  communicator_for(rank, tensor).wait(stream);
}

void bind_settings(py::module_& module) {
  py::class_<Configuration>(module, "Settings")
      .def(py::init([](const std::vector<std::string>& flags) {
        const CommandLine command = parse_command_line(flags, built_ins().choices());
        if (command.action != CommandLine::Action::kRun) throw bad_input("only settings can be given here");
        return command.configuration;
      }))
      .def("text", [](const Configuration& self,
                      const std::string& name) { return find_setting(name).text(self.values); })
      .def("given", [](const Configuration& self, const std::string& name) { return self.given(name); })
      .def_property_readonly("members", [](const Configuration& self) { return member_count(self.values); });
  module.def("learner_flags", learner_flags);
  module.def("select_names", select_names);
}

void bind_data(py::module_& module) {
  py::class_<SampleOrder>(module, "SampleOrder")
      .def("ids",
           [](const SampleOrder& order, std::int64_t epoch, std::int64_t position) {
             const at::Tensor ids = at::empty({order.batch_size({epoch, position})}, at::kLong);
             for (std::int64_t& id : std::span(ids.data_ptr<std::int64_t>(), ids.numel()))
               id = order.id_at(epoch, position++);
             return ids;
           })
      .def("next", [](const SampleOrder& order, std::int64_t epoch, std::int64_t position) {
        const Cursor next = order.next({epoch, position});
        return std::pair(next.epoch, next.position);
      });
  module.attr("UNKNOWN_COUNT") = kUnknownCount;
  module.def("share_of", [](std::int64_t total, std::int64_t pieces, std::int64_t index) {
    const Range share = share_of(total, pieces, index);
    return std::pair(share.begin, share.begin + share.size);
  });
  module.def("held_out_ids", [](std::int64_t size, bool held, double fraction, std::int64_t seed) {
    return ids_on_side(size, held ? Split::kEval : Split::kTrain, fraction, seed);
  });
  py::class_<Script::Data>(module, "Data").def(py::init<std::int64_t, std::string, std::string>());
  py::class_<Script::Scores>(module, "Scores").def(py::init<NamedValues, std::string>());
  py::class_<DataWorkers>(module, "DataWorkers")
      .def(py::init([](const ScriptRank& rank, const Configuration& settings, int workers,
                       std::function<pid_t(const std::vector<int>&)> fork) {
        DataProcesses::Options options =
            data_process_settings({settings.values, rank.job().registry, rank.job().rank});
        options.workers = workers;
        options.fork = std::move(fork);
        return std::make_unique<DataWorkers>(options, rank.job().rank.activity.heartbeat());
      }))
      .def("submit", &DataWorkers::submit)
      .def(
          "has_reply",
          [](const DataWorkers& self, double seconds) { return self.has_reply(Seconds(seconds)); },
          Unlocked());
}

// Returns an object that calls `callback` when it is dropped, with the type of the exception that is
// unwinding the stack, or None. Python hides that from a __del__ and from a generator, but not from a
// capsule.
py::object when_dropped(py::function callback) {
  const auto on_drop = [](PyObject* capsule) {
    PyObject* unwinding = PyErr_Occurred();
    const py::error_scope keeping_the_exception;
    const auto held =
        py::reinterpret_steal<py::function>(static_cast<PyObject*>(PyCapsule_GetPointer(capsule, nullptr)));
    try {
      held(py::handle(unwinding != nullptr ? unwinding : Py_None));
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(held);
    }
  };
  return py::reinterpret_steal<py::object>(PyCapsule_New(callback.release().ptr(), nullptr, on_drop));
}

void bind_process(RankClass& rank) {
  using enum Arrival::Kind;
  py::enum_<Arrival::Kind>(rank, "Kind")
      .value("CALL", kCall)
      .value("COLLECTIVE", kCollective)
      .value("IDLE", kIdle);
  rank.def(py::init<const Configuration&, int, std::function<void()>>())
      .def_property_readonly("rank", [](const ScriptRank& self) { return self.job().rank.host.rank(); })
      .def_property_readonly("size", [](const ScriptRank& self) { return self.job().rank.host.size(); })
      .def_property_readonly("device",
                             [](const ScriptRank& self) { return self.job().rank.device.where().str(); })
      .def_property_readonly("cores", [](const ScriptRank& self) { return self.job().rank.cores; })
      .def_property_readonly("stack_file", [](ScriptRank& self) { return self.progress().stack_file(); })
      .def("stop_wanted", [](const ScriptRank& self) { return self.job().requests.stop_wanted(); })
      .def("set_patient", [](ScriptRank& self, bool patient) { self.progress().set_patient(patient); })
      .def("enter",
           [](const ScriptRank& self, std::string_view phase) {
             self.job().rank.activity.enter(
                 static_cast<Phase>(std::ranges::find(kPhaseNames, phase) - kPhaseNames.begin()));
           })
      .def("meet",
           [](ScriptRank& self, Arrival::Kind kind, const std::string& call, const py::bytes& payload) {
             const auto meet =
                 guarded([](ScriptRank& rank_here, const Arrival& local) { return rank_here.meet(local); });
             std::vector<std::pair<std::string, py::bytes>> all;
             for (const Arrival& arrival : meet(self, {kind, call, payload}))
               all.emplace_back(arrival.call, arrival.payload);
             return all;
           })
      .def("fail", guarded([](ScriptRank& self, int code, const std::string& message) {
             self.fail(static_cast<ExitCode>(code), message);
           }))
      .def("leave", in_step([](ScriptRank& self) { self.leave(); }))
      .def("take", guarded([](ScriptRank& /*self*/, DataWorkers& workers) { return workers.take(); }))
      .def("all_reduce", guarded([](ScriptRank& self, const at::Tensor& tensor) {
             run_collective(self, tensor, &Communicator::all_reduce);
           }))
      .def("all_gather", guarded([](ScriptRank& self, const at::Tensor& tensor) {
             run_collective(self, tensor, &Communicator::all_gather);
           }))
      .def("broadcast", guarded([](ScriptRank& self, const at::Tensor& tensor, int root) {
             run_collective(self, tensor, [root](Communicator& group, Buffer buffer, Stream stream) {
               group.broadcast(buffer, root, stream);
             });
           }))
      .def("broadcast_where_different", in_step([](ScriptRank& self, const Tensors& tensors) {
             broadcast_where_different(self.job().rank, tensors);
           }));
}

void bind_run(RankClass& rank) {
  rank.def("open_run",
           [](ScriptRank& self, const Configuration& settings, const py::object& training) {
             const auto open =
                 in_step([](ScriptRank& rank_here, const Configuration& given, const Script& script) {
                   const auto code = rank_here.open_run(given, script);
                   return code ? std::optional(static_cast<int>(*code)) : std::nullopt;
                 });
             return open(self, settings, script_of(training));
           })
      .def("run_settings", [](const ScriptRank& self) { return self.opened_run().configuration(); })
      .def("order", [](const ScriptRank& self) { return self.loop().plan().order; })
      .def("start", in_step([](ScriptRank& self) { self.loop().start(); }))
      .def("has_steps_left", [](const ScriptRank& self) { return self.loop().has_steps_left(); })
      .def("note_stream_batch", [](const ScriptRank& self, std::int64_t samples,
                                   bool ends_epoch) { self.task().note_batch({samples, ends_epoch}); })
      .def("begin_step", in_step([](ScriptRank& self) {
             const std::int64_t samples = self.loop().begin_step().samples;
             const RunState& at = self.loop().state();
             return std::array{at.step(), at.epoch(), at.position(), samples};
           }))
      .def("end_step", in_step([](ScriptRank& self, const std::vector<NamedValues>& by_member,
                                  const std::vector<NamedValues>& evaluations, bool has_user_values,
                                  std::int64_t tokens) {
             self.task().note_values({by_member, evaluations, has_user_values});
             self.loop().end_step(tokens);
           }))
      .def("cancel_step", in_step([](ScriptRank& self) { self.loop().cancel_step(); }))
      .def("finish", in_step([](ScriptRank& self) { return static_cast<int>(self.loop().finish()); }))
      .def("last_step", [](const ScriptRank& self) { return self.loop().last_step(); })
      .def("steps_taken", [](const ScriptRank& self) { return self.loop().state().step(); })
      .def("tokens_taken", [](const ScriptRank& self) { return self.loop().state().tokens(); })
      .def("save_unfinished_run", guarded([](ScriptRank& self) { self.save_unfinished_run(); }))
      .def("close_run", &ScriptRank::close_run, Unlocked());
}

// Learners are named by their index in the run.
void bind_update(RankClass& rank) {
  using Indices = const std::vector<int>&;
  using Table = const std::vector<std::vector<double>>&;
  rank.def("begin_slice",
           guarded([](ScriptRank& self, Indices learners) { self.task().begin_slice(learners); }))
      .def("backward", guarded([](ScriptRank& self, int learner, const at::Tensor& loss, int member,
                                  bool is_last) { self.task().backward(learner, loss, member, is_last); }))
      .def("end_slice", guarded([](ScriptRank& self, Indices learners, std::int64_t slice) {
             self.task().end_slice(learners, slice);
           }))
      .def("finish_sums", guarded([](ScriptRank& self, Indices learners) {
             for (const int index : learners) self.task().learner(index).reducer->finish();
           }))
      .def("update",
           guarded([](ScriptRank& self, Indices learners, Table losses, const std::vector<double>& factors) {
             return self.task().update(learners, losses, factors);
           }))
      .def("summed_gradients",
           [](const ScriptRank& self, int learner, int member) {
             return self.task().learner(learner).summed_gradients(member);
           })
      .def("swap_average",
           [](const ScriptRank& self, int learner) { self.task().learner(learner).swap_average(); });
  py::class_<StepStatus>(rank, "StepStatus")
      .def_readonly("apply", &StepStatus::apply)
      .def_readonly("gradient_factor", &StepStatus::gradient_factor);
}

}  // namespace
}  // namespace lockstep

PYBIND11_MODULE(_lockstep, module) {
  using namespace lockstep;
  py::register_local_exception_translator(translate);
  report_to_caller();
  module.attr("version") = version();
  module.attr("has_cuda") = cuda_version() > 0;
  module.def("info", [](std::string_view text) { log::info("{}", text); });
  module.def("warn", [](std::string_view text) { log::warn("{}", text); });
  module.def("error", [](std::string_view text) { log::error("{}", text); });
  module.def("log_evaluation", [](const std::string& folder, std::int64_t step, const NamedValues& values) {
    RunState state;
    state.set_step(step);
    state.add_members();
    Reporter({{folder}, 1, 1}, std::nullopt, {}).evaluated(state, {evaluation_of({values})});
  });
  module.def("when_dropped", when_dropped);
  bind_settings(module);
  RankClass rank(module, "Rank");
  bind_data(module);
  bind_process(rank);
  bind_run(rank);
  bind_update(rank);
}
