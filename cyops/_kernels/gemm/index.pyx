# The one matrix product, and the packed matrices that it multiplies by.
#
# Offers: PackedMatrix, take_matrix, first_rows, set_row, fill_strip, strip_work, rounded_width,
#     reads_in_place, as_operand, gathered_width, gather_operand, take_counterpart,
#     fill_counterpart, strip_as_operand, Product, gemm, multiply, multiply_few_outputs, TILE_ROWS,
#     Weights, describe_weights, place_weights, pack_weights, take_transposed, pack_transposed,
#     can_join, place_joined, round_weights, round_gradients, input_factors, leave_unpacked,
#     panel_width, with_panel, strips_of, source_rows, all_zero.
# May use: base, host.

include "packed.pyx"
include "operands.pyx"
include "rounded_strips.pyx"
include "float_tile.pyx"
include "integer_tile.pyx"
include "product.pyx"
include "integer_weights.pyx"
include "weights.pyx"
include "input_factors.pyx"
include "transposed.pyx"
include "row_tile.pyx"
include "unpacked.pyx"
include "bare_product.pyx"
