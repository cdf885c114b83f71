#pragma once

#include <absl/container/node_hash_map.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <shared_mutex>

namespace grpojit::jit {

// A memo in which each value is made once, however many threads ask, and making one holds up no
// other key. Failures are not kept. Values never move.
template <typename Key, typename Value>
class OnceMap {
 public:
  template <typename Make>
  absl::StatusOr<const Value*> get(const Key& key, Make make) {
    Slot& slot = slot_for(key);
    if (const Value* ready = slot.ready.load(std::memory_order_acquire)) return ready;
    const std::lock_guard making(slot.making);
    if (!slot.value) {
      absl::StatusOr<Value> made = make();
      if (!made.ok()) return made.status();
      slot.ready.store(&slot.value.emplace(*std::move(made)), std::memory_order_release);
    }
    return &*slot.value;
  }

 private:
  struct Slot {
    std::mutex making;
    std::optional<Value> value;
    std::atomic<const Value*> ready = nullptr;
  };

  Slot& slot_for(const Key& key) {
    {
      const std::shared_lock reading(mutex_);
      if (const auto found = slots_.find(key); found != slots_.end()) return found->second;
    }
    const std::lock_guard writing(mutex_);
    return slots_[key];
  }

  std::shared_mutex mutex_;
  absl::node_hash_map<Key, Slot> slots_;
};

}  // namespace grpojit::jit
