"""Steps that are more than one forward and one backward pass."""

import torch


def chain(weight, length=30):
    """Saves the size of the weight at each link."""
    value = weight
    for _ in range(length):
        value = (value * 1.01).sin()
    return value


def forward_only(weight, index):
    value = chain(weight)
    if index % 2:
        value.sum().backward()


def unused_branch(weight, index):
    used, unused = chain(weight, 20), chain(weight * 2, 20)
    (unused if index == 2 else used).sum().backward()


def retained_graph(weight, index):
    value = chain(weight)
    value.sum().backward(retain_graph=True)
    value.square().sum().backward()


def double_backward(weight, index):
    (gradient,) = torch.autograd.grad(chain(weight, 12).sum(), weight, create_graph=True)
    gradient.square().sum().backward()


def hooks(weight, index):
    early = chain(weight, 2)
    early.register_hook(lambda gradient: gradient * float(early.detach().cpu().numpy().mean()))
    chain(early).sum().backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value**3

    @staticmethod
    def backward(context, gradient):
        slope = 3 * context.saved_tensors[0].detach().cpu().numpy() ** 2
        return gradient * torch.from_numpy(slope).to(gradient.device)


def custom_function(weight, index):
    chain(Cube.apply(chain(weight, 2))).sum().backward()


def closure(weight, index):
    def evaluate():
        weight.grad = None
        loss = chain(weight).mean()
        loss.backward()
        return loss

    torch.optim.LBFGS([weight], max_iter=2, tolerance_grad=0).step(evaluate)


def failure(weight, index):
    def fail(gradient):
        raise ArithmeticError

    middle = chain(weight, 15)
    if index == 2:
        middle.register_hook(fail)
    chain(middle, 15).sum().backward()


BODIES = [
    forward_only,
    unused_branch,
    retained_graph,
    double_backward,
    hooks,
    custom_function,
    closure,
    failure,
]
