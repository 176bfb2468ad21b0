from annostream.streams.model.dependencies import in_layers
from annostream.streams.model.record import prepare
from tests.support.retracting import made, output_of, update_of


def layers_of(*annotations):
    return in_layers(annotations, lambda own: prepare(own, keep_ids=True))


def test_each_comes_in_a_later_layer_than_its_parents():
    first, other = update_of(made(1)), update_of(made(2), 2)
    second, output = update_of(first), output_of(first, 3)
    assert layers_of(update_of(second), output, second, first, other) == [
        [first, other],
        [output, second],
        [update_of(second)],
    ]


def test_a_cycle_shares_the_last_layer():
    one, two = made(1, "one", {"updates": "2"}), made(1, "two", {"updates": "1"})
    one.annotationId, two.annotationId = "1", "2"
    assert layers_of(one, two, made(2)) == [[made(2)], [one, two]]
