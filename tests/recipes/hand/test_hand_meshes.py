import json
import os
import pickle

import numpy as np
import pytest
import scipy.sparse

import samestep
from samestep.recipes.hand.meshes import read_faces, write_obj

FACES = np.array([[0, 1, 2], [0, 2, 3]])
QUAD = (
    b"v 0 0 0\r\nv 1 0 0\r\nv 1 1 0\r\nvn 0 0 1\r\nv 0 1 0\r\n\r\nf 1/1/1 2//1 -2 -1 # a quad\r\n"
)


def like_mano(protocol=2, order="C", **more):
    model = {
        "f": np.array(FACES, np.uint32, order=order),
        "J_regressor": scipy.sparse.eye(4).tocsc(),
    }
    return pickle.dumps(model | more, protocol)


def test_polygons_become_triangles_and_survive_being_written(tmp_path):
    (path := tmp_path / "quad.obj").write_bytes(QUAD)
    np.testing.assert_array_equal(read_faces(path, 4), FACES)
    write_obj(path, np.eye(4, 3), FACES)
    np.testing.assert_array_equal(read_faces(path, 4), FACES)
    with pytest.raises(samestep.InputError, match="4 vertices, and the model has 778"):
        read_faces(path, 778)


@pytest.mark.parametrize(("protocol", "order"), [(0, "C"), (2, "C"), (2, "F"), (4, "C")])
def test_faces_come_from_a_pickle_without_running_it(tmp_path, protocol, order):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (path := tmp_path / "MANO_RIGHT.pkl").write_bytes(like_mano(protocol, order, x=MakesAFolder()))
    np.testing.assert_array_equal(read_faces(path, 4), FACES)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "content"), [("a.obj", QUAD), ("a.pkl", like_mano())], ids=["obj", "pkl"]
)
def test_a_damaged_mesh_gives_valid_faces_or_is_refused_by_name(tmp_path, name, content):
    random, path = np.random.default_rng(0), tmp_path / name
    for at in random.integers(len(content), size=150):
        path.write_bytes(content[:at] + random.bytes(1) + content[at + 1 :] * int(at % 4 > 0))
        try:
            assert set(read_faces(path, 4).ravel()) <= {0, 1, 2, 3}
        except samestep.InputError as error:
            assert name in str(error)


def test_the_demo_hand_is_closed_outward_and_articulated(hands):
    joints, vertices = (
        np.array(json.loads((hands / f"training_{n}.json").read_text())) for n in ("xyz", "verts")
    )
    faces = read_faces(hands / "faces.obj", vertices.shape[1])
    edges = {(face[i - 1], face[i]) for face in faces.tolist() for i in range(3)}
    assert edges == {(b, a) for a, b in edges}
    litres = 1000 * np.linalg.det(vertices[0][faces]).sum() / 6
    assert 0.2 < litres < 0.5
    assert np.linalg.norm(joints[:, 10] - joints[:, 9], axis=1) == pytest.approx(0.044, abs=1e-5)
    assert np.linalg.norm(joints[:, 12] - joints[:, 0], axis=1).std() > 0.01
