"""The contract of `Engine`. Every driver passes it, over its real engine and over any simulated one.

A subclass's tier provides the fixtures `rig`, `replica`, `fleet` and `save_weights`. The weights of seed 0
are those of `spec.model`.
"""

import asyncio
import json
import uuid
from collections import namedtuple

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.agent.engine.errors import EngineError, ProbeFailed
from rollout_fleet.agent.engine.requests import Generation, Lookup
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS
from rollout_fleet.api.version import BASE_VERSION
from rollout_fleet.api.weight_sync import ApplyMethod
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.http import COMPLETIONS_PATH, MODELS_PATH, BadRequest
from rollout_fleet.runtime.http.relay import Mixed
from tests.support.contracts.engine_serving_contract import ServingContract
from tests.support.generating import PROMPT, start_decoding
from tests.support.waiting import soon

NEXT_VERSION = WeightVersion(1, 1)
TIMEOUT = 60

Staged = namedtuple("Staged", ["digest", "path"])
Completion = namedtuple("Completion", ["tokens", "versions", "finish_reason", "cached_tokens"])


async def complete(engine, salt=None, is_exact=False, **fields):
    """Returns a greedy completion, for a request that was admitted under the base version."""
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    request = Generation(
        path=COMPLETIONS_PATH,
        body=json.dumps(body | fields).encode(),
        salt=salt or uuid.uuid4().hex,
        version=BASE_VERSION,
        is_exact=is_exact,
        adapter_names=(),
        is_adapter=lambda version: False,
        has_outlived_swap=lambda: False,
    )
    async with engine.generate(request) as reply:
        answer = json.loads(reply.translate(await reply.response.read()))
    (choice,) = answer["choices"]
    return Completion(
        tokens=choice["token_ids"],
        versions=[WeightVersion(span["epoch"], int(span["version"])) for span in choice["weight_versions"]],
        finish_reason=choice["finish_reason"],
        cached_tokens=answer["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


async def stage(replica, update):
    digest = (await replica.offer(update)).staged[update.id]
    return Staged(digest, replica.stage / "copies" / f"{digest}.json")


async def take_over(replica):
    """Stops the replica's agent, and returns a driver for its engine."""
    await replica.server.stop()
    engine = await replica.engine()
    await engine.describe()
    return engine


async def load(engine, digest, path):
    await engine.pause()
    await engine.load(digest, path, TIMEOUT)
    await engine.resume()


def ability_or_skip(ability):
    if ability is None:
        pytest.skip("This engine lacks the ability.")
    return ability


class EngineContract(ServingContract):
    """These tests call the driver directly. Those of `ServingContract` go through an agent and a gateway."""

    def probe_for(self, seed):
        """Returns a probe that only the weights of `seed` pass."""
        raise NotImplementedError

    async def send_weights(self, weight_transfer, seed):
        """Does a trainer's part: has the engine join it, and receive all the weights of `seed`."""
        raise NotImplementedError

    @pytest.fixture
    def engine_and_adapter(self):
        """This is an engine that was started to take adapters, and the host copy of one."""
        raise NotImplementedError

    @pytest.fixture
    async def staged(self, replica, save_weights):
        """This is the host copy of the weights of seed 1."""
        return await stage(replica, save_weights(1))

    @pytest.fixture
    async def engine(self, replica, staged):
        """This engine serves the base version, and no agent drives it."""
        return await take_over(replica)

    async def test_an_engine_describes_its_checkpoint_and_what_it_holds(self, engine):
        info = await engine.describe()

        assert (info.digest, info.ranks, info.may_be_asleep) == (BASE_DIGEST, 1, False)
        assert "model.norm.weight" in info.layout.required <= info.layout.shapes.keys()
        assert info.layout.slots > 0

    async def test_a_load_changes_the_tokens_and_the_base_model_can_be_loaded_back(self, engine, staged):
        base = await complete(engine)
        await load(engine, *staged)

        assert (await engine.describe()).digest == staged.digest
        assert (await complete(engine)).tokens != base.tokens

        await load(engine, BASE_DIGEST, None)
        assert (await complete(engine)).tokens == base.tokens

    async def test_a_pause_holds_running_and_new_requests_until_the_engine_resumes(self, engine):
        running = await start_decoding(engine, complete(engine, max_tokens=200))
        await engine.pause()
        await engine.label(NEXT_VERSION)
        waiting = asyncio.create_task(complete(engine))
        finished, _ = await asyncio.wait([running, waiting], timeout=0.5)
        await engine.resume()

        assert not finished
        assert (await running).versions == [BASE_VERSION, NEXT_VERSION]
        assert (await waiting).versions == [NEXT_VERSION]

    async def test_an_exact_request_is_never_answered_by_another_version(self, engine):
        assert (await complete(engine, is_exact=True)).versions == [BASE_VERSION]
        await engine.label(NEXT_VERSION)

        with pytest.raises(Mixed):
            await complete(engine, is_exact=True)

    async def test_a_request_whose_tokens_would_have_no_label_is_refused(self, engine):
        with pytest.raises(BadRequest, match="Beam search"):
            await complete(engine, use_beam_search=True)

    async def test_a_paused_engine_aborts_its_requests(self, engine):
        running = await start_decoding(engine, complete(engine, max_tokens=3000))
        await engine.pause()
        await engine.abort_all()

        assert (await running).finish_reason == "abort"

    async def test_a_prefix_is_shared_under_one_salt_until_the_cache_is_reset(self, engine):
        cached = [(await complete(engine, salt)).cached_tokens for salt in ("a", "b", "a")]
        assert await engine.reset_cache(recompute_running=False)

        assert cached == [0, 0, 96]
        assert (await complete(engine, "a")).cached_tokens == 0

    async def test_a_running_request_outlives_the_clearing_of_every_cache(self, engine):
        undisturbed = await complete(engine, max_tokens=200)
        running = await start_decoding(engine, complete(engine, max_tokens=200))
        await engine.pause()
        assert not await engine.reset_cache(recompute_running=False)
        await soon(lambda: engine.reset_cache(recompute_running=True))
        await engine.zero_kv_cache()
        await engine.reset_encoder_cache()
        await engine.resume()

        assert (await running).tokens == undisturbed.tokens

    async def test_a_probe_passes_only_on_its_own_weights(self, engine):
        await engine.run_probe(self.probe_for(0), TIMEOUT)

        with pytest.raises(ProbeFailed, match="logprobs"):
            await engine.run_probe(self.probe_for(1), TIMEOUT)

    async def test_the_logits_are_judged_by_the_first_step_after_a_load(self, engine, staged):
        await load(engine, *staged)
        assert await engine.are_logits_finite(TIMEOUT) is None

        await engine.ask_for_a_token()
        assert await engine.are_logits_finite(TIMEOUT) is True

    async def test_the_stats_count_generated_tokens(self, engine):
        before = await engine.stats()
        await complete(engine)

        async def has_counted():
            return (await engine.stats()).tokens_generated >= before.tokens_generated + 8

        await soon(has_counted)
        assert 0 <= before.cache_usage <= 1
        assert b"# TYPE " in before.metrics
        assert b"process_" not in before.metrics  # the agent has these names for its own process

    async def test_the_list_of_models_names_the_fleet_and_its_adapter(self, engine):
        request = Lookup(
            method="GET", path=MODELS_PATH, body=b"", adapter_names=(), current_adapter_name="step-1"
        )
        async with engine.look_up(request) as reply:
            models = json.loads(reply.translate(await reply.response.read()))["data"]

        assert (models[0]["id"], models[-1]["id"]) == ("policy", "step-1")

    async def test_the_server_info_is_that_of_one_server(self, engine):
        config = (await engine.server_info())["vllm_config"]

        assert config["parallel_config"]["data_parallel_size"] == 1
        assert config["model_config"]["max_model_len"] > len(PROMPT)

    async def test_a_driver_never_reaches_the_process_that_follows_its_own(self, replica, engine, staged):
        await load(engine, *staged)
        assert await engine.end()
        successor = await replica.engine()

        assert (await successor.describe()).digest == BASE_DIGEST
        for call in (engine.watch_health, engine.resume, lambda: complete(engine)):
            with pytest.raises(EngineError, match="restarted"):
                await call()

    @pytest.mark.parametrize(("level", "kept"), [(1, BASE_DIGEST), (2, None)])
    async def test_only_a_sleep_of_level_1_keeps_the_proof(self, engine, level, kept):
        sleep_mode = ability_or_skip(engine.sleep_mode)
        before = await complete(engine)
        assert await sleep_mode.sleep(level) == kept
        assert (await engine.describe()).may_be_asleep

        await sleep_mode.wake(WEIGHTS)
        if not kept:
            await engine.load(BASE_DIGEST, None, TIMEOUT)
        await sleep_mode.wake(KV_CACHE)

        assert not (await engine.describe()).may_be_asleep
        assert (await complete(engine)).tokens == before.tokens

    async def test_preparing_writes_nothing_and_an_audit_passes_on_true_weights(self, engine, staged):
        preparer = ability_or_skip(engine.preparer)
        await soon(lambda: preparer.prepare("preparation", *staged), TIMEOUT)
        await engine.run_probe(self.probe_for(0), TIMEOUT)

        await load(engine, *staged)
        await soon(lambda: preparer.prepare("audit", *staged), TIMEOUT)
        await engine.run_probe(self.probe_for(1), TIMEOUT)

    async def test_an_adapter_changes_the_tokens_until_whole_weights_replace_it(self, engine_and_adapter):
        engine, adapter = engine_and_adapter
        adapters = ability_or_skip(engine.adapters)
        base = await complete(engine)
        await engine.pause()
        assert await adapters.load(*adapter, TIMEOUT, check_base=True) is ApplyMethod.ADAPTER
        await engine.resume()

        assert (await engine.describe()).digest == adapter.digest
        assert (await complete(engine)).tokens != base.tokens

        await load(engine, BASE_DIGEST, None)
        assert (await complete(engine)).tokens == base.tokens

    async def test_a_finished_transfer_leaves_the_engine_with_the_trainers_weights(self, engine):
        weight_transfer = ability_or_skip(engine.weight_transfer)
        await engine.pause()
        await self.send_weights(weight_transfer, 1)
        await weight_transfer.finish("transferred", TIMEOUT)
        await engine.resume()

        assert (await engine.describe()).digest == "transferred"
        await engine.run_probe(self.probe_for(1), TIMEOUT)
