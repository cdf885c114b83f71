// Finds the chunk and slab sizes with which a given route fits a budget. The planner compares
// routes.
#pragma once

#include <optional>

#include "lib/head/plan/schedule.h"

namespace grpojit::head {

// A GEMM with fewer rows is bound by reading its other operand, at about 250 operations a byte.
inline constexpr double kBalancedRows = 256;

Problem with_every_gradient(Problem problem);

class ScheduleSearch {
 public:
  ScheduleSearch(const Problem& problem, const jit::DeviceInfo& device, const Shape& shape,
                 const Budget& budget);

  // Each is empty if nothing fits.
  std::optional<Schedule> direct() const;
  std::optional<Schedule> forward_only(Route route) const;
  std::optional<Schedule> chunked(Route route) const;
  std::optional<Schedule> lean(Route route, bool may_keep) const;

  // Takes it from what the limit leaves over, so it never changes the route or the chunks.
  void add_split_room(Schedule& schedule) const;

  // In GEMMs of the whole batch.
  double cost(const Schedule& schedule) const;
  size_t total_bytes(const Schedule& schedule) const;
  // The least memory of any schedule that was tried.
  size_t least_bytes() const { return least_bytes_; }

 private:
  const Problem& sized() const { return backward_ ? *backward_ : problem_; }
  bool fits(const Schedule& schedule) const;
  std::optional<Schedule> if_fits(const Schedule& schedule) const;

  int64_t hidden_gradient_tiles(int rows) const;
  int useful_split_tiles(Route route, int rows) const;
  int vital_split_tiles(Route route, int rows) const;
  int64_t wave_steps(int rows, int columns) const;

  Schedule with_kept_scores(Schedule schedule) const;
  void grow_forward(Schedule& schedule) const;
  void grow_slab(Schedule& schedule) const;
  void grow_square(Schedule& schedule) const;

  const Problem& problem_;
  std::optional<Problem> backward_;
  const jit::DeviceInfo& device_;
  const Shape& shape_;
  const Budget& budget_;
  int least_rows_;
  mutable size_t least_bytes_ = SIZE_MAX;
};

}  // namespace grpojit::head
