#pragma once

#include <absl/container/node_hash_map.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "lib/base/fork_guard.h"

namespace grpojit::jit {

// A memo in which each value is made once, however many threads ask, and making one holds up no
// other key. Failures are not kept. Values never move.
template <typename Key, typename Value>
class OnceMap {
 public:
  // Null unless the value is ready. It never waits for one that is being made.
  const Value* find(const Key& key) {
    const std::shared_lock reading(mutex_);
    const auto found = slots_.find(key);
    return found == slots_.end() ? nullptr : found->second.ready.load(std::memory_order_acquire);
  }

  template <typename Make>
  absl::StatusOr<const Value*> get(const Key& key, Make make) {
    if (const Value* ready = find(key)) return ready;
    Slot& slot = slot_for(key);
    const std::lock_guard making(slot.making);
    if (!slot.value) {
      absl::StatusOr<Value> made = make();
      if (!made.ok()) return made.status();
      slot.value.emplace(*std::move(made));
    }
    slot.ready.store(&*slot.value, std::memory_order_release);
    return &*slot.value;
  }

  // Keeps `value`, unless there is one or another thread is making it. It never waits for that.
  void offer(const Key& key, Value value) {
    Slot& slot = slot_for(key);
    const std::unique_lock making(slot.making, std::try_to_lock);
    if (!making || slot.value) return;
    slot.ready.store(&slot.value.emplace(std::move(value)), std::memory_order_release);
  }

 private:
  struct Slot {
    std::mutex making;
    int generation = fork_generation();
    std::optional<Value> value;
    std::atomic<const Value*> ready = nullptr;
  };

  Slot& slot_for(const Key& key) {
    const std::lock_guard writing(mutex_);
    Slot& slot = slots_[key];
    // The thread that was making this at a fork does not exist in the child.
    if (slot.generation != fork_generation()) {
      std::construct_at(&slot.making);
      slot.generation = fork_generation();
    }
    return slot;
  }

  std::shared_mutex mutex_;
  absl::node_hash_map<Key, Slot> slots_;
};

}  // namespace grpojit::jit
