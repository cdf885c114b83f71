// Who waits for what in the Blackwell main loop. It is written over a `Machine`, so that the tests
// run the very same steps on the host. A machine has:
//
//   wait(barrier, parity)    until the phase of that parity is complete
//   load(stage, step)        one arrival at the stage's full barrier, and the bytes that it awaits
//   multiply(stage, accumulator, adds)
//   release_stage(barrier)   once the MMAs so far are done, an arrival in each of the two blocks
//   publish(barrier)         the same, in this block alone
//   read(accumulator)        from tensor memory into registers
//   arrive(barrier)          one arrival for the warp
#pragma once

namespace grpojit::kernel {

// A place in a ring, and the parity of the lap.
template <int kSlots>
struct Cursor {
  int slot = 0;
  int parity = 0;

  constexpr void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

// Each of the three roles keeps one of its own. A new barrier counts its phase of parity 1 as
// complete, so in the first lap nobody waits for a slot to be free.
template <int kStages, int kReaders>
class Protocol {
 public:
  static constexpr int kAccumulators = 2;
  static constexpr int kBarriers = 2 * (kStages + kAccumulators);

  static constexpr int stage_full(int stage) { return stage; }
  static constexpr int stage_free(int stage) { return kStages + stage; }
  static constexpr int accumulator_full(int accumulator) { return 2 * kStages + accumulator; }
  static constexpr int accumulator_free(int accumulator) {
    return 2 * kStages + kAccumulators + accumulator;
  }

  // Each block multicasts into the other's stage, so a stage is free once both say so.
  static constexpr int arrivals_at(int barrier, int cluster) {
    if (barrier >= accumulator_free(0)) return kReaders;
    return barrier >= stage_free(0) && barrier < accumulator_full(0) ? cluster : 1;
  }

  template <typename Machine>
  void load_tile(Machine& machine, int steps) {
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      machine.wait(stage_free(stage_.slot), stage_.parity ^ 1);
      machine.load(stage_.slot, step);
    }
  }

  // A block must not end while an arrival from its neighbour is on the way.
  template <typename Machine>
  void finish_loading(Machine& machine) {
    for (int i = 0; i < kStages; ++i, stage_.advance())
      machine.wait(stage_free(stage_.slot), stage_.parity ^ 1);
  }

  template <typename Machine>
  void multiply_tile(Machine& machine, int steps) {
    machine.wait(accumulator_free(accumulator_.slot), accumulator_.parity ^ 1);
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      machine.wait(stage_full(stage_.slot), stage_.parity);
      machine.multiply(stage_.slot, accumulator_.slot, step > 0);
      machine.release_stage(stage_free(stage_.slot));
    }
    machine.publish(accumulator_full(accumulator_.slot));
    accumulator_.advance();
  }

  template <typename Machine>
  void read_tile(Machine& machine) {
    machine.wait(accumulator_full(accumulator_.slot), accumulator_.parity);
    machine.read(accumulator_.slot);
    machine.arrive(accumulator_free(accumulator_.slot));
    accumulator_.advance();
  }

 private:
  Cursor<kStages> stage_;
  Cursor<kAccumulators> accumulator_;
};

}  // namespace grpojit::kernel
