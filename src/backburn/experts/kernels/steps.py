"""The steps that both passes of both operators consist of, in 16 bits or FP8, on either backend."""

from types import ModuleType

import torch
from torch import Tensor

from backburn.experts.args import GroupedGemmArgs, MoeArgs, Routing
from backburn.experts.backends import select_experts_backend
from backburn.experts.kernels import portable
from backburn.experts.kernels.operands import Operand, OperandPair
from backburn.experts.kernels.permute import dispatch_tokens
from backburn.experts.kernels.quantize import GroupedRows, compute_group_amaxes, quantize_rows, quantize_weight
from backburn.experts.kernels.token_cast import MAX_TOKEN_SIZE, quantize_tokens
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT, get_fp8_dtype
from backburn.matmul.groups import build_row_groups
from backburn.matmul.layout import align_rows, allocate_aligned, is_column_major
from backburn.primitives.alignment import ALIGNMENT_BYTES
from backburn.primitives.row_tile import reshape_to_matrix
from backburn.quantization.formats import validate_fp8_support

# A 16-bit GEMM that gathers is several percent slower. Above this intermediate size, a copy of the rows costs less.
_MAX_SIZE_FOR_16BIT_GATHER = 1536


class GroupedSteps:
    """The state that the steps of one pass share: the groups, the precision, and the module that runs the GEMMs."""

    def __init__(self, args: GroupedGemmArgs | MoeArgs, offsets: Tensor, row_count: int) -> None:
        self.x = args.x
        self.granularity = args.fp8_granularity
        if self.granularity is not None:
            validate_fp8_support(self.x.device)
        self.row_count = row_count
        self.groups = build_row_groups(offsets, row_count)
        self.gemms: ModuleType = portable
        if select_experts_backend(args.backend, self.x.device, self.x.dtype, self.granularity) == "hopper":
            from backburn.experts.kernels import hopper

            self.gemms = hopper

    def allocate_rows(self, column_count: int) -> Tensor:
        return allocate_aligned(self.row_count, column_count, self.x.dtype, self.x.device)

    def allocate_amaxes(self) -> Tensor | None:
        return self.x.new_zeros(self.groups.group_count, dtype=torch.float32) if self.granularity == "tensor" else None

    def prepare_rows(
        self,
        rows: Tensor,
        tensor_role: int,
        needs_rowwise: bool = True,
        needs_transposed: bool = False,
        amaxes: Tensor | None = None,
    ) -> OperandPair:
        if self.granularity is None or not (needs_rowwise or needs_transposed):
            return OperandPair(Operand(rows), Operand(rows.T))
        source = GroupedRows(rows, self.groups)
        return quantize_rows(source, self.granularity, tensor_role, needs_rowwise, needs_transposed, amaxes)

    def prepare_weight(self, weight: Tensor, bounds: Tensor | None = None, are_bounds_known: bool = False) -> Operand:
        if self.granularity is None:
            return Operand(weight)
        return quantize_weight(weight, self.granularity, bounds, are_bounds_known)

    def multiply_rows(
        self, rows: OperandPair, weight: Operand, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            out = self.allocate_rows(weight.data.shape[1])
        self.gemms.multiply_rows(out, rows.rowwise, weight, self.groups, bias)
        return out

    def compute_weight_gradient(self, d_weight: Tensor, d_outputs: OperandPair, inputs: OperandPair) -> None:
        if is_column_major(d_weight):
            self.gemms.multiply_transposed_rows(d_weight.mT, inputs.transposed, d_outputs.transposed, self.groups)
        else:
            self.gemms.multiply_transposed_rows(d_weight, d_outputs.transposed, inputs.transposed, self.groups)


class MoeSteps(GroupedSteps):
    """Adds the steps whose operands are tokens, and selects what the Hopper GEMM fuses."""

    def __init__(self, args: MoeArgs, routing: Routing) -> None:
        super().__init__(args, routing.offsets, args.expert_indices.numel())
        self.assignment_rows = routing.assignment_rows
        self.row_tokens = routing.row_assignments // args.expert_indices.shape[1]
        _, hidden_size, intermediate_size = args.down_weight.shape
        can_fuse = self.gemms is not portable and self.granularity in (None, "tensor")
        if self.granularity is None:
            is_gather_selected = hidden_size % 8 == 0 and intermediate_size <= _MAX_SIZE_FOR_16BIT_GATHER
        else:
            is_gather_selected = hidden_size % 16 == 0 and hidden_size <= MAX_TOKEN_SIZE
        self.gathers_in_gemm = can_fuse and is_gather_selected  # in whole 16-byte vectors
        # TMA accesses the halves of the pre-activation separately, so the second must start on a 16-byte boundary.
        self.fuses_gate = can_fuse and intermediate_size * self.x.itemsize % ALIGNMENT_BYTES == 0
        self.fuses_gradient_casts = (
            self.granularity is not None
            and self.gathers_in_gemm
            and intermediate_size % ALIGNMENT_BYTES == 0
            and not args.gate.interleaved
            and args.gate_up_bias is None  # its gradient is a sum of 16-bit rows
        )

    def _copy_to_rows(self, tokens: Tensor) -> OperandPair:
        rows = dispatch_tokens(tokens, self.assignment_rows)
        return OperandPair(Operand(rows), Operand(rows.T))

    def prepare_tokens(
        self,
        tokens: Tensor,
        tensor_role: int,
        amaxes: Tensor | None,
        d_weight: Tensor | None = None,
        transposed_weights: Tensor | None = None,
    ) -> OperandPair:
        """Return `x` or dy as rows, and for the gradient `d_weight` also as their transpose.

        With the granularity "tensor", this fills the zeroed `amaxes`. `transposed_weights` requires
        `fuses_gradient_casts`, and multiplies each row in the transpose and in `amaxes`.
        """
        needs_transposed = d_weight is not None
        if self.granularity is None:
            # The GEMM gathers only A, and dy is B of a column-major gradient.
            if not self.gathers_in_gemm or (d_weight is not None and is_column_major(d_weight)):
                return self._copy_to_rows(tokens)
            tokens = align_rows(tokens)
            return OperandPair(*(Operand(data, row_tokens=self.row_tokens) for data in (tokens, tokens.T)))
        source = GroupedRows(reshape_to_matrix(tokens), self.groups, 0, self.row_tokens, transposed_weights)
        if not self.gathers_in_gemm:
            if amaxes is not None:  # each token is read once, and only its amax is gathered
                token_amaxes = torch.linalg.vector_norm(tokens, torch.inf, dim=1, keepdim=True)
                compute_group_amaxes(source._replace(matrix=token_amaxes), amaxes)
            return quantize_rows(source, self.granularity, tensor_role, True, needs_transposed, amaxes)
        data, scale_inv, token_amaxes = quantize_tokens(source.matrix, get_fp8_dtype(self.granularity, tensor_role))
        rowwise = Operand(data, scale_inv.take(self.row_tokens), "row", tensor_role == GRAD_OUTPUT, self.row_tokens)
        compute_group_amaxes(source._replace(matrix=token_amaxes[:, None]), amaxes)
        if not needs_transposed:
            return OperandPair(rowwise, None)
        return quantize_rows(source, self.granularity, tensor_role, False, True, amaxes)._replace(rowwise=rowwise)

    def prepare_transposed_inputs(self, known_amaxes: Tensor | None) -> OperandPair:
        if self.granularity is None:
            return self._copy_to_rows(self.x)
        source = GroupedRows(self.x, self.groups, row_tokens=self.row_tokens)
        return quantize_rows(source, self.granularity, INPUT, False, True, known_amaxes)
