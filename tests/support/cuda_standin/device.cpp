// A "cuda" device for a CPU-only torch: host memory and the CPU's kernels, under CUDA's dispatch keys.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

using namespace c10;

static const Device GPU(DeviceType::CUDA, 0);
static std::atomic<long> launches{0};
static void (*on_sync)(const char*) = nullptr;

extern "C" long standin_launches() { return launches; }
extern "C" void standin_on_sync(void (*callback)(const char*)) { on_sync = callback; }

// ---- one device with one stream, on which everything has always finished

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return DeviceType::CUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// ---- memory

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto pointer = GetCPUAllocator()->allocate(bytes);
    pointer.unsafe_set_device(GPU);
    return pointer;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
static DeviceMemory device_memory;
REGISTER_ALLOCATOR(DeviceType::CUDA, &device_memory)

// Ordinary memory, but it remembers what it gave out, for `is_pinned`. It outlives every tensor.
static struct PinnedMemory final : Allocator {
  std::mutex lock;
  std::map<const void*, DataPtr> given;
  DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
}& pinned_memory = *new PinnedMemory;

DataPtr PinnedMemory::allocate(size_t bytes) {
  std::lock_guard guard(lock);
  auto owner = GetCPUAllocator()->allocate(bytes + 1);
  void* address = owner.get();
  given.emplace(address, std::move(owner));
  auto release = [](void* address) {
    std::lock_guard guard(pinned_memory.lock);
    pinned_memory.given.erase(address);
  };
  return DataPtr(address, address, release, Device(kCPU));
}

static Storage borrow(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr pointer(const_cast<void*>(storage.data()), new Storage(storage), release, device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &device_memory;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(pointer), allocator, true);
}

static at::Tensor over(Storage storage, const at::Tensor& like, DispatchKey key) {
  InferenceMode same_kind(like.is_inference());
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// ---- random numbers: as with Philox, a generator's state is a seed and an offset

struct Counter final : GeneratorImpl {
  uint64_t state[2] = {default_rng_seed_val, 0};
  Counter() : GeneratorImpl(GPU, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(detail::getNonDeterministicRandom()), state[0]; }
  uint64_t get_offset() const override { return state[1]; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state[1] = offset;
  }
  void set_state(const TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(state), "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof(state));
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    at::Tensor bytes = at::detail::empty_cpu({sizeof(state)}, kByte);
    memcpy(bytes.data_ptr(), state, sizeof(state));
    return bytes.getIntrusivePtr();
  }
  Counter* clone_impl() const override {
    auto* copy = new Counter;
    memcpy(copy->state, state, sizeof(state));
    return copy;
  }
};
static at::Generator& default_generator = *new at::Generator;  // the first one made

// While it lives, the CPU's generator draws for `counter`.
struct Draw {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Tensor before = host.get_state();
  at::Generator counter;
  at::Tensor seeded;
  explicit Draw(at::Generator given) : counter(given) {
    TORCH_CHECK(counter.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    host.set_current_seed((counter.current_seed() * 0x9E3779B97F4A7C15 + counter.get_offset()) * 0xBF58476D1CE4E5B9 >> 32);
    seeded = host.get_state();
  }
  ~Draw() {
    bool has_drawn = memcmp(host.get_state().data_ptr(), seeded.data_ptr(), 24);  // the seed and the position
    if (has_drawn) counter.set_offset(counter.get_offset() + 4);
    host.set_state(before);
  }
};

// ---- kernels

template <class Change>
static IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList();
  impl::GenericList changed(items.elementType());
  for (size_t i = 0; i < items.size(); i++) changed.push_back(map_tensors(items.get(i), change));
  return changed;
}

static bool has(const std::string& name, std::initializer_list<const char*> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto part) { return name.find(part) != std::string::npos; });
}

// Runs the CPU's kernel on aliases of the device's tensors.
static void on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::set_") return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);  // only metadata
  size_t count = schema.arguments().size(), base = stack->size() - count;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors;  // on the device, and its alias
  std::vector<std::pair<Storage, Storage>> storages;
  at::Generator generator = default_generator;
  bool has_host = false, has_mask = false, is_copy = name == "aten::copy_";
  bool is_indexing = name == "aten::index" || has(name, {"index_put"});
  for (size_t i = 0; i < count; i++) {
    IValue& value = (*stack)[base + i];
    auto* alias = schema.arguments()[i].alias_info();
    if (value.isDevice() && value.toDevice().is_cuda()) value = Device(kCPU);
    if (value.isGenerator()) generator = std::exchange(value, IValue()).toGenerator();
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      has_mask |= is_indexing && i == 1 && tensor.scalar_type() == kBool;
      if (!tensor.is_cuda()) {
        has_host |= is_copy || tensor.dim() > 0 || (alias && alias->isWrite());
        return tensor;
      }
      for (auto& [gpu, cpu] : tensors)
        if (gpu.is_same(tensor)) return cpu;
      Storage storage;
      for (auto& [gpu, cpu] : storages)
        if (gpu.is_alias_of(tensor.storage())) storage = cpu;
      if (!storage) storage = storages.emplace_back(tensor.storage(), borrow(tensor.storage(), Device(kCPU))).second;
      return tensors.emplace_back(tensor, over(storage, tensor, DispatchKey::CPU)).second;
    });
  }
  bool may_mix = is_copy || is_indexing || has(name, {"_foreach_addc", "_foreach_copy"});
  TORCH_CHECK(!has_host || may_mix || tensors.empty(),
              "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! (", name, ")");

  bool reads = has(name, {"_local_scalar_dense", "::equal", "::masked_select", "unique", "::bincount"}) || name == "aten::nonzero";
  bool waits = is_copy ? has_host && !(*stack)[base + 2].toBool() : reads || has_mask || (is_indexing && has_host);
  if (waits && on_sync) on_sync(name.c_str());
  auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  launches += !(returned && !returned->isWrite()) && !has(name, {"empty"});

  std::optional<Draw> draw;
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !has(name, {"attention", "sdp"})) draw.emplace(generator);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

  for (auto& [gpu, cpu] : storages)
    if (gpu.data() != cpu.data()) {  // the kernel resized it
      auto pointer = cpu.set_data_ptr(DataPtr(cpu.mutable_data(), Device(kCPU)));
      pointer.unsafe_set_device(GPU);
      gpu.set_data_ptr_noswap(std::move(pointer));
      gpu.set_nbytes(cpu.nbytes());
    }
  for (auto& [gpu, cpu] : tensors)
    if (gpu.sizes() != cpu.sizes() || gpu.strides() != cpu.strides() || gpu.storage_offset() != cpu.storage_offset())
      gpu.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++)
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      for (auto& [gpu, cpu] : tensors)
        if (cpu.is_same(tensor)) return gpu;
      if (is_copy) return tensor;
      for (auto& [gpu, cpu] : storages)
        if (cpu.is_alias_of(tensor.storage())) return over(gpu, tensor, DispatchKey::CUDA);
      return over(borrow(tensor.storage(), GPU), tensor, DispatchKey::CUDA);
    });
}

#define ON_CPU torch::CppFunction::makeFromBoxedFunction<&on_cpu>()
TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(ON_CPU); }

// For ops that have another kernel for CUDA: composites that call a CUDA stub, and c10d's.
extern "C" void standin_take(const char* space, const char* name) {
  (new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__))->impl(name, ON_CPU);
}

// Makes CUDA the accelerator, which the autograd engine insists on. It must be loaded before torch first asks.
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return GPU; }
  int getNumGPUs() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard guard(pinned_memory.lock);
    return pinned_memory.given.count(address);
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }
  Generator getNewGenerator(DeviceIndex) const override {
    Generator made = make_generator<Counter>();
    if (!default_generator.defined()) default_generator = made;
    return made;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
