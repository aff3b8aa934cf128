"""NDIF's controller, made able to deploy on demand with nnsight 0.8.1.

ndif 0.1.2 passes ``trust_remote_code`` to two methods that lost that keyword in nnsight 0.8.1.
"""

import ray
from ndif.services.ray.deployments.controller.controller import _ControllerActor
from nnsight.modeling.mixins.remotable import Remotable


def ignoring_trust_remote_code(method):
    """Wrap a bound class method so that it accepts the keyword and drops it."""

    def call(*args, trust_remote_code=False, **kwargs):
        return method(*args, **kwargs)

    return staticmethod(call)


@ray.remote(num_cpus=1, num_gpus=0, max_restarts=-1, resources={"head": 1})
class CompatibleController(_ControllerActor):
    """Patches nnsight in the controller's own process only."""

    def __init__(self, *args, **kwargs):
        Remotable.describe_checkpoint = ignoring_trust_remote_code(Remotable.describe_checkpoint)
        Remotable.max_tp_size = ignoring_trust_remote_code(Remotable.max_tp_size)
        super().__init__(*args, **kwargs)
