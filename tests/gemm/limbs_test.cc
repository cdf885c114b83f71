// fp32 heads: their GEMMs by bf16 limbs, their scratch, and bf16 hidden states beside them.

#include <cmath>
#include <random>

#include "lib/gemm/limb_product.h"
#include "lib/head/plan/planner.h"
#include "lib/head/plan/product_scratch.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using gemm::ExactOperand;

// Numbers in [-1, 1), in the order that the GEMM sees them.
struct GemmOperand {
  GemmOperand(int64_t row_count, int64_t column_count, bool is_transposed, DType precision,
              unsigned seed)
      : transposed(is_transposed),
        array(DType::kFloat32, {is_transposed ? column_count : row_count,
                                is_transposed ? row_count : column_count}) {
    std::mt19937 random(seed);
    Array rounded(precision, {1});
    for (int64_t i = 0; i < array.size(); ++i) {
      rounded.set(0, std::uniform_real_distribution(-1.0, 1.0)(random));
      array.set(i, rounded.get(0));
    }
  }

  float& at(int64_t row, int64_t column) {
    if (transposed) std::swap(row, column);
    return reinterpret_cast<float*>(array.bytes.data())[row * array.shape[1] + column];
  }

  bool transposed;
  Array array;
};

jit::Matrix as_matrix(const Tensor& tensor) {
  return {tensor.data, abi::Element::kF32, tensor.shape[0], tensor.shape[1], tensor.strides[0]};
}

class Limbs : public VenueTest {
 protected:
  // Two tiles down, two across and three deep, with no side a multiple of 8.
  static constexpr int kRows = 261;
  static constexpr int kColumns = 267;
  static constexpr int kDepth = 515;
  static constexpr size_t kRoom = size_t{6} * 512 * 256;

  // `out` is added to if there is no bias.
  static Array multiply(const GemmOperand& a, const GemmOperand& b, const GemmOperand& out,
                        const GemmOperand* bias, ExactOperand exact) {
    Stage stage(device());
    const Buffer scratch = stage.scratch("scratch", jit::kProductScratchBytes);
    const jit::Product product{
        .a = as_matrix(stage.input("a", a.array)),
        .transpose_a = a.transposed,
        .b = as_matrix(stage.input("b", b.array)),
        .transpose_b = b.transposed,
        .out = as_matrix(stage.input("out", out.array)),
        .add = bias == nullptr,
        .bias = bias != nullptr ? static_cast<const float*>(stage.input("bias", bias->array).data)
                                : nullptr,
        .scratch = scratch.data,
        .scratch_bytes = scratch.bytes};
    stage.fetch_as("out", "result");
    const Buffer room = stage.scratch("room", kRoom);
    EXPECT_OK(device().enter(nullptr, [&] {
      const op::Family family = gemm::kLimbsFamily;
      const op::LoadedFamily splitter =
          must(load_family(family, {}, family->configs({}, device().info().target).front(),
                           shared_engine().kernel_cache(), device()));
      return gemm::multiply_by_limbs(product, exact, room, splitter, device(), nullptr);
    }));
    return must(stage.download()).at("result");
  }

  static double dot(GemmOperand& a, GemmOperand& b, int row, int column) {
    double sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += double{a.at(row, k)} * b.at(k, column);
    return sum;
  }
};

TEST_P(Limbs, EachOfTheThreeGemmsIsFarCloserThanBf16) {
  // The logits, `grad_hidden` and `grad_weight`, and then those that read bf16 hidden states.
  for (const auto& [transpose_a, transpose_b, exact] :
       {std::tuple{false, true, ExactOperand::kNeither},
        {false, false, ExactOperand::kNeither},
        {true, false, ExactOperand::kNeither},
        {false, true, ExactOperand::kA},
        {true, false, ExactOperand::kB}}) {
    const auto precision = [](bool is_exact) {
      return is_exact ? DType::kBFloat16 : DType::kFloat32;
    };
    GemmOperand a(kRows, kDepth, transpose_a, precision(exact == ExactOperand::kA), 1);
    GemmOperand b(kDepth, kColumns, transpose_b, precision(exact == ExactOperand::kB), 2);
    GemmOperand out(kRows, kColumns, false, DType::kFloat32, 3);
    GemmOperand bias(1, kColumns, false, DType::kFloat32, 4);
    const Array got = multiply(a, b, out, transpose_b ? &bias : nullptr, exact);
    double worst = 0;
    for (int i = 0; i < kRows * kColumns && !std::isnan(worst); i += 23) {
      const int row = i / kColumns;
      const int column = i % kColumns;
      const double base = transpose_b ? bias.at(0, column) : out.at(row, column);
      worst = std::max(std::abs(got.get(i) - base - dot(a, b, row, column)), worst);
    }
    // One bf16 limb would be off by about 5e-2.
    EXPECT_LT(worst, 2e-4) << transpose_a << transpose_b << static_cast<int>(exact);
  }
}

TEST_P(Limbs, InfinitiesAndNanSpreadAsInFp32) {
  GemmOperand a(kRows, kDepth, false, DType::kFloat32, 1);
  GemmOperand b(kDepth, kColumns, true, DType::kFloat32, 2);
  a.at(0, 5) = INFINITY;
  a.at(1, 300) = NAN;
  a.at(2, 7) = 0;
  a.at(3, 7) = 0.5;  // It has no low limb.
  b.at(7, 0) = -INFINITY;
  b.at(9, 1) = std::numeric_limits<float>::lowest();
  const GemmOperand out(kRows, kColumns, false, DType::kFloat32, 3);
  const Array got = multiply(a, b, out, nullptr, ExactOperand::kNeither);
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 16; ++column) {
      const int index = row * kColumns + column;
      const auto want = static_cast<float>(out.array.get(index) + dot(a, b, row, column));
      EXPECT_THAT(static_cast<float>(got.get(index)),
                  ::testing::NanSensitiveFloatNear(
                      want, std::isfinite(want) ? 2e-4F + 1e-4F * std::abs(want) : 0))
          << row << ", " << column;
    }
  }
}

GRPOJIT_TEST_ON(Limbs, logits_venues());

class Fp32Head : public VenueTest {
 protected:
  // On a GPU, no GEMM is too thin to split.
  static CaseShape shape() {
    if (!on_gpu()) return {.hidden = 19, .bias = true};
    return {.sequences = 4, .positions = 130, .hidden = 259, .vocab = 523, .bias = true};
  }

  static void narrow_hidden(Case& source) {
    Array& hidden = source.inputs.at("hidden");
    Array narrow(DType::kBFloat16, hidden.shape);
    for (int64_t i = 0; i < hidden.size(); ++i) narrow.set(i, hidden.get(i));
    hidden = narrow;
    reference::draw_rollout_logprobs(source, 1);
  }

  // Only `grad_hidden` is rounded to bf16.
  static void expect_close_but_for_rounding(Arrays results, Arrays expected) {
    EXPECT_EQ(results.at("grad_hidden").dtype, DType::kBFloat16);
    expect_close(results, expected, DType::kBFloat16);
    results.erase("grad_hidden");
    expected.erase("grad_hidden");
    expect_close(results, expected, DType::kFloat32);
  }
};

TEST_P(Fp32Head, MeetsTheFp32Tolerances) { check_loss(random_case(shape(), 1)); }

TEST_P(Fp32Head, TakesBf16HiddenStates) {
  Case source = random_case(shape(), 2);
  narrow_hidden(source);
  expect_close_but_for_rounding(run_loss(source), reference::loss(source));
  if (is_lean()) return;
  reference::add_id_lists(source, "support", 5, /*flat=*/false, 1);
  reference::draw_rollout_logprobs(source, 1);
  PlanOptions sparse = options();
  sparse.route = Route::kSparse;
  expect_close_but_for_rounding(run_loss(source, sparse), reference::loss(source));
}

GRPOJIT_TEST_ON(Fp32Head, [] {
  std::vector<Venue> venues = linear_venues();
  std::erase_if(venues, [](const Venue& venue) { return head::uses_wgmma(venue.route); });
  return venues;
}());

class ProductScratch : public ::testing::Test {
 protected:
  static constexpr size_t kMiB = size_t{1} << 20;

  // Expects a schedule within the limit, on the planner's route, wherever the planner has one.
  head::ProductScratch scratch_within(size_t limit) const {
    const head::Budget budget{.limit = limit};
    const auto planned =
        head::choose_schedule(call_.problem, device_, call_.shape, budget, Route::kAuto);
    if (!planned.ok()) return {};
    const head::Choices choices =
        must(head::make_choices(call_, device_, {.limit = limit, .allow_tf32 = allow_tf32_}));
    const head::Schedule& schedule = choices.schedule;
    EXPECT_EQ(schedule.route, planned->route);
    EXPECT_LE(head::schedule_bytes(call_.problem, device_, call_.shape, schedule), limit);
    static char start;
    return head::divide_product_scratch(choices, device_.target, &start);
  }

  jit::DeviceInfo device_{.target = must(parse_target("sm_80")), .multiprocessors = 108};
  bool allow_tf32_ = false;
  head::Request call_{.problem = {.kind = &head::kLinearGrpoLossKind,
                                  .vocab = 151936,
                                  .hidden = 1536,
                                  .grad_input = true,
                                  .grad_weight = true,
                                  .grad_weight_fp32 = true},
                      .shape = {.tokens = 4096, .sequences = 4, .longest = 1024}};
};

TEST_F(ProductScratch, CublasltGets32MiBWhereThereIsRoomAndNoLimitStopsWorking) {
  call_.problem.dtype = DType::kBFloat16;
  EXPECT_EQ(scratch_within(8192 * kMiB).library.bytes, 32 * kMiB);
  for (size_t limit = kMiB; limit < 4096 * kMiB; limit += limit / 7)
    EXPECT_EQ(scratch_within(limit).limbs.bytes, 0);
}

TEST_F(ProductScratch, AnFp32HeadMakesRoomForLimbsUnlessTheyAreNoUse) {
  for (size_t limit = kMiB; limit < 8192 * kMiB; limit += limit / 7) {
    const size_t limbs = scratch_within(limit).limbs.bytes;
    EXPECT_GE(limbs, limit < 80 * kMiB ? 0 : std::min(limit / 5, 128 * kMiB)) << limit;
  }
  allow_tf32_ = true;
  EXPECT_EQ(scratch_within(8192 * kMiB).limbs.bytes, 0);
  allow_tf32_ = false;
  device_.target = must(parse_target("sm_89"));
  EXPECT_EQ(scratch_within(8192 * kMiB).limbs.bytes, 0);
}

}  // namespace
}  // namespace grpojit::test
