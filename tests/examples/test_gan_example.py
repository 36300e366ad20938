import base64

import pytest
import torch
from helpers import assert_survives_a_kill, last_state, records

import samestep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def words(example):
    return [example("gan.py:Gan"), "width=32", "critic_steps=2", "steps=800", "workers=0"]


@pytest.fixture(scope="module")
def trained(words, tmp_path_factory):
    return samestep.train(*words, run=tmp_path_factory.mktemp("run")).run


def test_it_learns_and_its_pictures_are_in_the_report(trained):
    first, *_, last = records(trained, "val")
    assert last["distance"] < first["distance"] / 2
    picture = (trained / "samples/step-00000800/digits.png").read_bytes()
    assert base64.b64encode(picture).decode() in (trained / "report.html").read_text("utf-8")


def test_it_equals_a_hand_written_loop(words):
    result = samestep.train(*words, "steps=8", "schedule.name=constant")
    torch.manual_seed(0)
    task = type(result.task)(result.task.config)
    generator, critic = task.generator, task.critic
    adam = [torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.9)) for net in (critic, generator)]
    for step in range(1, 9):
        batch = samestep.replay(result.run, step).batch
        real, fake = batch["real"], generator(batch["noise"]).detach()
        between = (batch["share"] * real + (1 - batch["share"]) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
        adam[0].zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        adam[0].step()
        if step % 2 == 0:
            adam[1].zero_grad()
            (-critic(generator(batch["noise"])).mean()).backward()
            adam[1].step()
    torch.testing.assert_close(
        last_state(result.run, "model"), task.state_dict(), rtol=0, atol=1e-6
    )


def test_it_ends_with_the_same_bits_after_a_kill(words, trained):
    assert_survives_a_kill(words, trained)


def test_check_finds_no_fault(words):
    assert [finding for finding in samestep.check(*words) if finding.level == "fault"] == []
