"""Tile metadata: a few int32 scalars that a producer warp passes to its consumers through shared memory.

Metadata can have a pipeline of its own, or accompany the stages of an operand's pipeline. In the second case, the
producer writes it before it issues the TMA load, so the operand's full barrier covers it and it needs no barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.pipeline import Pipeline, consumer_release, consumer_wait

# The number of buffers for metadata that accompanies another pipeline, a power of two. These buffers are never
# released, so the kernel's other barriers must keep every consumer fewer than this many iterations behind the producer.
METADATA_STAGES = gl.constexpr(8)


@gluon.jit
def allocate_metadata(stage_count: gl.constexpr, field_count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate `stage_count` buffers of `field_count` int32 fields. `field_count` must be a power of two."""
    return gl.allocate_shared_memory(gl.int32, [stage_count, field_count], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def get_metadata_buffer(buffers: gl.shared_memory_descriptor, pipeline_count: gl.tensor) -> gl.shared_memory_descriptor:
    """Return the buffer for `pipeline_count`, out of `METADATA_STAGES` buffers."""
    return buffers.index(ptx.make_opaque(pipeline_count & (METADATA_STAGES - 1)))


@gluon.jit
def _get_field_indices(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Return the field indices in a layout in which every thread holds all fields."""
    return gl.arange(0, buffer.shape[0], gl.BlockedLayout([buffer.shape[0]], [32], [gl.num_warps()], [0]))


@gluon.jit
def write_metadata(buffer: gl.shared_memory_descriptor, fields: gl.tuple) -> None:
    """Store the scalars `fields` at the start of `buffer`, and -1 in its remaining fields."""
    field_indices = _get_field_indices(buffer)
    vector = gl.full_like(field_indices, -1)
    for index in gl.static_range(len(fields)):
        vector = gl.where(field_indices == index, fields[index], vector)
    buffer.store(vector)


@gluon.jit
def read_metadata(buffer: gl.shared_memory_descriptor, field_count: gl.constexpr) -> gl.tuple:
    """Return the first `field_count` fields of `buffer` as scalars."""
    field_indices = _get_field_indices(buffer)
    vector = buffer.load(field_indices.type.layout)
    fields: gl.tuple = ()
    for index in gl.static_range(field_count):
        fields += (gl.sum(gl.where(field_indices == index, vector, 0), 0),)
    return fields


@gluon.jit
def consume_metadata(pipeline: Pipeline, pipeline_count: gl.tensor, field_count: gl.constexpr) -> gl.tuple:
    """Wait for a stage of a metadata pipeline, release it, and return its first `field_count` fields."""
    fields = read_metadata(consumer_wait(pipeline, pipeline_count), field_count)
    consumer_release(pipeline, pipeline_count)
    return fields
