#include "worker/core/parallel_for.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <future>

namespace lockstep {
namespace {

// LibTorch has one default generator for all threads. A dispatch key that it leaves to other projects lets us
// hand each thread's own to every operator that takes one, however deep within another it is called.
constexpr auto kThreadGeneratorKey = c10::DispatchKey::DeferredInit;

thread_local int thread_index = 0;
thread_local const at::Generator* thread_generator = nullptr;

bool is_generator(const c10::Argument& formal) {
  const auto* optional = formal.type()->castRaw<c10::OptionalType>();
  return optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

void call_with_thread_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  for (std::size_t i = stack->size() - formals.size(); const c10::Argument& formal : formals) {
    c10::IValue& given = (*stack)[i++];
    if (thread_generator != nullptr && given.isNone() && is_generator(formal)) given = *thread_generator;
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kThreadGeneratorKey), stack);
}

struct ThreadGeneratorKernels {
  ThreadGeneratorKernels() {
    all.fallback(torch::CppFunction::makeFallthrough());
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (op && name.getNamespace() == "aten" &&
          std::ranges::any_of(op->schema().arguments(), is_generator)) {
        aten.impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&call_with_thread_generator>());
      }
    }
  }

  torch::Library all{torch::Library::IMPL, "_", kThreadGeneratorKey, __FILE__, __LINE__};
  torch::Library aten{torch::Library::IMPL, "aten", kThreadGeneratorKey, __FILE__, __LINE__};
};

std::future<void> launch_on_pool(int index, const std::function<void(int)>& work) {
  static const ThreadGeneratorKernels kernels;
  const auto task = std::make_shared<std::packaged_task<void()>>([index, &work] {
    thread_local const at::Generator generator = at::detail::createCPUGenerator();
    thread_generator = &generator;
    thread_index = index;
    const c10::impl::IncludeDispatchKeyGuard drawing_from_it(kThreadGeneratorKey);
    work(index);
  });
  std::future<void> done = task->get_future();
  at::launch([task] { (*task)(); });
  return done;
}

}  // namespace

void parallel_for(int count, const std::function<void(int)>& work) {
  if (count == 1) return work(0);
  std::packaged_task<void(int)> first(work);
  std::vector<std::future<void>> calls;
  calls.push_back(first.get_future());
  for (int index = 1; index < count; ++index) calls.push_back(launch_on_pool(index, work));
  first(0);
  for (const std::future<void>& call : calls) call.wait();
  for (std::future<void>& call : calls) call.get();
}

int parallel_index() { return thread_index; }

at::Generator current_generator(at::Device device) {
  return thread_generator != nullptr && device.is_cpu() ? *thread_generator
                                                        : at::globalContext().defaultGenerator(device);
}

}  // namespace lockstep
