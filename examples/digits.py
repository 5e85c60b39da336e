"""Classify and cluster scikit-learn's handwritten digits by transport distances alone."""

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import load_digits
from sklearn.manifold import SpectralEmbedding
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import fastot


def main(count=1797):
    ink, labels = (array[:count] for array in load_digits(return_X_y=True))
    pixels = np.float32(np.indices((8, 8)).reshape(2, -1).T)
    # Debiased, the matrix is symmetric with a zero diagonal, as scikit-learn expects.
    distances = fastot.pairwise(
        ink, points=pixels, metric="euclidean", reg=0.5, normalize=True, debias=True
    )
    print(distances)

    neighbours = KNeighborsClassifier(3, metric="precomputed")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    accuracy = cross_val_score(neighbours, distances.value, labels, cv=folds).mean()
    print(f"Accuracy of the 3 nearest neighbours: {accuracy:.1%}")

    layout = SpectralEmbedding(
        10, affinity="precomputed_nearest_neighbors", n_neighbors=15, random_state=0
    )
    clusters = AgglomerativeClustering(10).fit_predict(layout.fit_transform(distances.value))
    agreement = adjusted_rand_score(labels, clusters)
    print(f"Adjusted Rand index of 10 clusters: {agreement:.2f}")
    return accuracy, agreement


if __name__ == "__main__":
    main()
