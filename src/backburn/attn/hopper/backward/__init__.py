"""The backward kernels. Start with `kernel`, which describes the warp roles and the main loop."""
