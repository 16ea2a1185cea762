"""The state that training starts or resumes from."""

import jax
import jax.numpy as jnp
import numpy as np

from sldisent.inference.classifier import Classifier
from sldisent.inference.evaluate import open_evaluation_store
from sldisent.models.network import get_variable_shapes, initialise_variables
from sldisent.models.variables import Variables, merge_variables
from sldisent.runs.checkpoints import Checkpoints
from sldisent.runs.metadata import Run
from sldisent.training.plan import encode_training_labels
from sldisent.training.step import TrainState, create_train_state
from sldisent.training.transfer import load_backbone_variables, replace_backbone_variables


def load_initial_state(run: Run, checkpoints: Checkpoints, step: int) -> TrainState:
    """Return the state of `run` at `step`, without the backbone if that is frozen."""
    config = run.config
    network = run.build_network()
    with_backbone = not config.model.freeze
    if step:
        shapes = jax.eval_shape(
            lambda variables: create_train_state(variables, config, run.steps),
            get_variable_shapes(network, with_backbone=with_backbone),
        )
        saved = checkpoints.load(step, variables=shapes.variables, optimizer=shapes.optimizer)
        return TrainState(jnp.int32(step), saved["variables"], saved["optimizer"])
    variables = initialise_variables(network, config.seed, with_backbone=with_backbone)
    if run.parent_run and with_backbone:
        parent_variables = load_backbone_variables(config.model.weights)
        variables = replace_backbone_variables(run.backbone, variables, parent_variables)
    elif config.model.weights and not run.parent_run:
        variables = run.backbone.load_pretrained_variables(variables, config.model.weights)
    if config.model.imprint and "model.imprint" in run.backbone.config_keys:
        variables = _imprint_heads(run, variables)
    return create_train_state(variables, config, run.steps)


def _imprint_heads(run: Run, variables: Variables) -> Variables:
    """Return `variables` with each head initialised from the training clips' embeddings.

    This is weight imprinting (Qi et al. 2018, arXiv:1712.07136).
    """
    store = open_evaluation_store(run, None)
    frozen = load_backbone_variables(run.config.model.weights) if run.config.model.freeze else {}
    classifier = Classifier(run)
    outputs = classifier.read_split(
        classifier.replicate_variables(merge_variables(frozen, variables)), store, "train"
    )
    embeddings = np.stack([clip.temporal for clip in outputs])
    labels_by_head = encode_training_labels(run, store)
    parameters = dict(variables["params"])
    for index, head in enumerate(run.config.model.heads):
        labels = labels_by_head[head]
        class_indices = np.arange(len(run.vocabularies[head]))
        is_in_class = labels[:, None] == class_indices if labels.ndim == 1 else labels > 0
        name = f"head{index}"
        parameters[name] = run.backbone.imprint_head(parameters[name], embeddings, is_in_class)
    return variables | {"params": parameters}
