# The one matrix product, and the packed matrices that it multiplies by.
#
# Offers: PackedMatrix, take_matrix, first_rows, set_row, fill_strip, is_integer, strip_work,
#     rounded_width, round_row, as_operand, Product, gemm, multiply, multiply_few_outputs, TILE_ROWS,
#     Weights, describe_weights, place_weights, pack_weights, take_transposed, pack_transposed,
#     place_joined, leave_unpacked, panel_width, with_panel, strips_of, source_rows, all_zero.
# May use: base, host.

include "packed.pyx"
include "operands.pyx"
include "float_tile.pyx"
include "integer_tile.pyx"
include "product.pyx"
include "integer_weights.pyx"
include "weights.pyx"
include "row_tile.pyx"
include "unpacked.pyx"
include "bare_product.pyx"
