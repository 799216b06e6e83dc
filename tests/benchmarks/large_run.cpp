#include "tests/benchmarks/large_run.h"

#include "core/project/run_writer.h"
#include "tests/support/synthetic_layer.h"

namespace espalier::test {

void write_large_run(const std::filesystem::path& project_path) {
  RunRecord run{.model = {.name = (project_path.parent_path() / "no model").string()}, .block_count = 2};
  run.recipe = {.method = Method::sparsegpt, .sparsity = parse_sparsity("0.5")};
  run.recipe.layer_rules = {{.pattern = "quantized", .bits = kSyntheticBits}};
  run.plan = make_plan(run.recipe,
                       {{.module = "pruned", .columns = 8192}, {.module = "quantized", .block = 1, .columns = 8192}});
  TensorView tokens = generate_tensor(DataType::i32, 1, [] { return 0; });
  tokens.shape = {1, 1};

  RunWriter writer(Project::open_or_create(project_path), run, tokens);
  for (const bool is_quantized : {false, true}) {
    const std::string name = is_quantized ? "quantized" : "pruned";
    const LayerRecord layer{name, name, is_quantized ? 1 : 0, 28672, 8192, 0.5};
    writer.add_block({{layer, make_synthetic_layer(layer, is_quantized)}}, 0);
  }
  writer.mark_done(0);
}

}  // namespace espalier::test
