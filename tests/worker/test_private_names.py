"""The private names of torch and numba that evictd relies on. Look at each use when either gets a new release.

TorchRec's are checked at import, in `torchrec/upstream.py`. These are relied on too, and have no name to check:

- the frames of `Module.requires_grad_`, of clipping, of `AveragedModel` and of Lightning's loader, and the variable
  `strict` in that of `Module.load_state_dict` (`callers`, `habits`, `saving/state_dicts`)
- `.metadata`, its `storage_data`, and `torch.save`'s zip layout (`distributed/checkpoint/`)
- attributes of instances: `_opt_called`, `_per_optimizer_states`, `_last_lr`, `_is_fsdp_managed_module`,
  `_divide_by_initial_world_size`, a backend's `options._timeout`, and a numba dispatcher's `_cache`
- `GOMP_parallel` in torch's library, without which a thread pool is used (`native/threads`)
- numba's options `_nrt`, `no_cfunc_wrapper` and `no_cpython_wrapper` (`native/jit`)
"""

from pkgutil import resolve_name

import pytest

USES = {
    "one update when a backward pass ends, and none for autograd.grad": [
        "torch._C._current_graph_task_id",
        "torch._C._will_engine_execute_node",
        "torch.autograd.Variable._execution_engine.queue_callback",
    ],
    "hearing and telling of an overflow, also of a scaler that begins late": [
        "torch.amp.GradScaler._get_scale_async",
        "torch.amp.GradScaler._lazy_init_scale_growth_tracker",
    ],
    "rows in a state dict, and casts of the module": [
        "torch.nn.Module._save_to_state_dict",
        "torch.nn.Module._load_from_state_dict",
        "torch.nn.Module._apply",
    ],
    "following DDP's options": ["torch.nn.parallel.DistributedDataParallel._active_ddp_module"],
    "gradients of zeros that have no memory": ["torch.Tensor._is_zerotensor"],
    "going past forward only where no hook would miss it": ["torch.nn.modules.module._global_forward_hooks"],
    "noticing a tracer on this thread": [
        "torch._C._is_tracing",
        "torch._C._get_dispatch_mode",
        "torch.fx._symbolic_trace._is_fx_tracing_flag",
    ],
    "checks that survive torch.export": ["torch._assert_async", "torch._check"],
    "packing gradients in one call": ["torch._foreach_copy_"],
    "a gloo group among some ranks": [
        "torch.distributed.distributed_c10d._get_default_store",
        "torch._C._distributed_c10d.PrefixStore",
    ],
    "reading a read-only cache of kernels": [
        "numba.core.caching.FunctionCache",
        "numba.core.caching.CompileResultCacheImpl",
    ],
    "vector instructions and system calls": ["numba.core.cgutils", "numba.types.ExternalFunction"],
}


@pytest.mark.parametrize("use", USES)
def test_they_exist(use):
    for name in USES[use]:
        resolve_name(name)
