"""From a network's program to its launches."""

from collections.abc import Collection, Iterable, Iterator

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.contraction.choose import estimated_seconds, plan_contraction
from tenferro_jax._plan.contraction.eager import MOST_EAGER_STEPS
from tenferro_jax._plan.network.carried_batch import carry_batch
from tenferro_jax._plan.network.launches import Product, share_launches
from tenferro_jax._plan.network.program import VALUE_NAME, Network, Value
from tenferro_jax._plan.problem import Arithmetic, Contraction, contraction_of
from tenferro_jax._plan.steps import Constant, Plan, Step, short_type
from tenferro_jax._plan.target import Target


@planned.latest(64)
def plan_network(network: Network, target: Target, is_eager: bool = False) -> Plan:
    if sum(len(value.products) for value in network.values) > MOST_EAGER_STEPS:
        is_eager = False
    carried = carry_batch(network, target)
    after = set(range(len(network.values))).difference(carried.before, carried.members)
    parts = [
        *_launches(network, carried.before, target, is_eager),
        carried.plan,
        *_launches(network, after, target, is_eager),
    ]
    steps = tuple(step for part in parts for step in part.steps)
    constants = {constant.name: constant for part in parts for constant in part.constants}
    return Plan(steps, tuple(constants.values()), _names(network.results))


def _names(numbers: Iterable[int]) -> tuple[str, ...]:
    return tuple(map(VALUE_NAME.format, numbers))


def _launches(
    network: Network, numbers: Collection[int], target: Target, is_eager: bool
) -> Iterator[Plan]:
    products = list(_products(network, numbers, is_eager))
    results = _names(network.needed_outside(numbers))
    for part in share_launches(products, results, target):
        yield _own_launches(part, target) if isinstance(part, Product) else part


def network_seconds(network: Network, target: Target, is_eager: bool) -> float:
    """The cost model's estimate. No extent may be zero."""
    products = _products(network, range(len(network.values)), is_eager)
    return sum(estimated_seconds(product.problem, target) for product in products)


def _products(network: Network, numbers: Iterable[int], is_eager: bool) -> Iterator[Product]:
    for number in sorted(numbers):
        value, name, addend = network.values[number], VALUE_NAME.format(number), None
        for count, (a, b) in enumerate(value.products, 1):
            problem = _problem(network, value, a, b, accumulates=count > 1, is_eager=is_eager)
            out = name if count == len(value.products) else f"{name}, {count} products"
            produces = short_type(value.dtype, network.shape(value))
            yield Product(
                problem, VALUE_NAME.format(a), VALUE_NAME.format(b), addend, out, produces
            )
            addend = out


def _problem(
    network: Network, value: Value, a: int, b: int, accumulates: bool, is_eager: bool
) -> Contraction:
    lhs, rhs = network.values[a], network.values[b]
    arithmetic = Arithmetic(
        (lhs.dtype, rhs.dtype, value.dtype),
        scales=accumulates,
        accumulates=accumulates,
        compute=network.compute.for_result(value.dtype),
        is_eager=is_eager,
    )
    first, second, out = ((x.labels, network.shape(x)) for x in (lhs, rhs, value))
    return contraction_of(first, second, out, arithmetic)


def _own_launches(product: Product, target: Target) -> Plan:
    """One contraction's plan under the network's names, each buffer written once."""
    plan = plan_contraction(product.problem, target)
    names = {"lhs": product.lhs, "rhs": product.rhs, "into": product.addend or ""}
    ones = [Constant(x, 1, product.result.dtype) for x in ("alpha", "beta") if product.addend]
    constants = []
    for constant in (*plan.constants, *ones):
        names[constant.name] = f"{constant.dtype} {constant.value!r}"  # so equal ones are shared
        constants.append(constant._replace(name=names[constant.name]))

    steps = []
    for position, step in enumerate(plan.steps, 1):
        reads = tuple(name and names[name] for name in step.reads)
        overwrites = step.overwrites and names[step.overwrites]
        for buffer in step.writes:
            is_result = buffer.name == "result" and position == len(plan.steps)
            names[buffer.name] = product.out + ("" if is_result else f": {buffer.name} {position}")
        writes = tuple(buffer._replace(name=names[buffer.name]) for buffer in step.writes)
        steps.append(Step(step.kernel, reads, writes, overwrites, product.produces))
    return Plan(tuple(steps), tuple(constants))
