"""A hand-written training loop, against which the engine's is checked."""

import torch

from samestep.loading.order import Order


def batches(task):
    dataset, config = task.dataset("train"), task.config
    order = Order(len(dataset), config.batch_size, config.seed)
    for step in range(1, config.steps + 1):
        yield task.collate([dataset[index] for index in order.indices(step)])


def fresh(kind, **settings):
    config = kind.Config(**settings)
    torch.manual_seed(config.seed)
    return kind(config)


def train_by_hand(task, optimizer, rho=0.0, clip=None, after_update=lambda: None):
    """Returns the loss of each step."""

    def gradient(batch):
        optimizer.zero_grad()
        output = task(batch)
        loss = task.loss(output, batch)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        loss.backward()
        return output, loss.item()

    losses = []
    for step, batch in enumerate(batches(task), 1):
        task.step.fill_(step)
        output, loss = gradient(batch)
        if rho:
            saved = {name: tensor.clone() for name, tensor in task.state_dict().items()}
            used = [p for p in task.parameters() if p.grad is not None]
            norm = torch.cat([p.grad.flatten() for p in used]).norm()
            for parameter in used:
                parameter.data += rho * parameter.grad / norm
            gradient(batch)
            task.load_state_dict(saved)
        if clip:
            torch.nn.utils.clip_grad_norm_(task.parameters(), clip)
        optimizer.step()
        with torch.no_grad():
            task.after_step(output)
        after_update()
        losses.append(loss)
    return losses
