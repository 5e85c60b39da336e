"""Carry cell types from a labelled sample to a new one, which has a type that the first lacks."""

import numpy as np

import fastot


def transfer(reference, labels, new):
    """Each new cell's label, and the share of its mass that found a match."""
    names, codes = np.unique(labels, return_inverse=True)
    # The cost of a match that can be believed, from one half of the reference to the other.
    usual = fastot.solve_sample(reference[::2], reference[1::2], reg=0).value
    result = fastot.solve_sample(new, reference, reg=usual / 10, unbalanced=2 * usual)
    votes = result.average(np.eye(len(names))[codes])
    return names[votes.argmax(1)], result.marginal_a * len(new)


def main(cells=3000):
    rng = np.random.default_rng(0)
    names, centres = np.array(["T", "NK", "monocyte", "B"]), 2 * rng.normal(size=(4, 20))
    known, truth = rng.choice(3, cells), rng.choice(4, cells, p=[0.5, 0.1, 0.2, 0.2])
    reference, new = (centres[kinds] + rng.normal(size=(cells, 20)) for kinds in (known, truth))
    found, matched = transfer(reference, names[known], new + 0.3)
    found = np.where(matched > np.median(matched) / 2, found, "unknown")
    accuracy = (found == np.where(truth < 3, names[truth], "unknown")).mean()
    print(f"{accuracy:.1%} of the cells have the right label, or rightly none")
    return accuracy


if __name__ == "__main__":
    main()
