"""Performance optimizations, verified by counting operations rather than by timing."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler

from benchmarks.meter import OperationCounter
from benchmarks.paired_clips import make_paired_clips
from tests.support.tiny import TEXT_EMBEDDING_SIZE, make_tiny_pipeline, save_lora
from videocontrolnet import PRESETS, CachedFlow, DisFlow, FlowFormer, RaftFlow, propagate
from videocontrolnet.components.diffusion import controlnet_painter
from videocontrolnet.components.diffusion.denoiser import predict_noise
from videocontrolnet.components.diffusion.denoising_loop import ControlSchedule, DenoisingConfig
from videocontrolnet.components.diffusion.options import GenerationOptions
from videocontrolnet.components.diffusion.painter import PreparedRequest
from videocontrolnet.components.diffusion.samplers import select_sampler
from videocontrolnet.components.footage.source_frames import Shot, read_frames
from videocontrolnet.components.propagation.motion import MotionEstimator
from videocontrolnet.components.propagation.painter import PaintRequest

CLIP = make_paired_clips(6, size=(48, 32), pan=(-1.5, 0))[0]


def generate_frame(pipe, **options):
    """Return one frame, and the scheduler name and guidance batch size of every step."""
    steps = []

    def record_step(pipe, step, timestep, tensors):
        steps.append((type(pipe.scheduler).__name__.removesuffix("Scheduler"), len(tensors["prompt_embeds"])))
        return tensors

    callback = {"callback_on_step_end": record_step, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    return pipe(CLIP[:1], "ink", generator=torch.manual_seed(0), output_type="np", **callback, **options).frames, steps


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "paper"}, [("DDIM", 2)] * 20),
        ({}, [("DPMSolverMultistep", 2)] * 14),
        ({"num_inference_steps": 3}, [("DDIM", 2)] * 3),
        ({"preset": "fast"}, [("DPMSolverMultistep", 2)] * 6),
    ],
)
def test_preset_selects_sampler_and_restores_scheduler(options, expected):
    pipe = make_tiny_pipeline()
    assert generate_frame(pipe, **options)[1] == expected
    assert isinstance(pipe.scheduler, DDIMScheduler) and pipe.config.scheduler[1] == "DDIMScheduler"


def test_user_scheduler_is_not_replaced():
    pipe = make_tiny_pipeline(scheduler=EulerDiscreteScheduler(steps_offset=1))
    assert generate_frame(pipe)[1] == [("EulerDiscrete", 2)] * 20


@pytest.mark.parametrize("has_user_lora", [False, True])
def test_fast_preset_applies_lcm_lora_for_one_call(tmp_path, has_user_lora):
    pipe = make_tiny_pipeline(lcm_lora=save_lora(tmp_path / "lcm", ["to_k", "conv1"]))
    without_user_lora = generate_frame(pipe, preset="fast")[0]
    if has_user_lora:
        pipe.load_lora_weights(save_lora(tmp_path / "user"), adapter_name="user")
        pipe.set_adapters("user", 0.6)
    before = generate_frame(pipe, num_inference_steps=2)[0]
    fast, steps = generate_frame(pipe, preset="fast")
    assert steps == [("LCM", 1)] * 4 and np.array_equal(fast, without_user_lora) != has_user_lora
    assert np.array_equal(generate_frame(pipe, num_inference_steps=2)[0], before)
    assert any("base_layer" in name for name in pipe.unet.state_dict()) == has_user_lora
    pipe.register_to_config(lcm_lora=save_lora(tmp_path / "other", ["to_q"]))
    assert not np.array_equal(generate_frame(pipe, preset="fast")[0], fast)


def test_paused_fast_stream_does_not_affect_other_calls(tmp_path):
    pipe = make_tiny_pipeline(lcm_lora=save_lora(tmp_path))
    before = [generate_frame(pipe, preset=preset, num_inference_steps=2)[0] for preset in ("balanced", "fast")]
    paused = pipe.stream(CLIP, "ink", preset="fast", num_inference_steps=1)
    next(paused)
    during = [generate_frame(pipe, preset=preset, num_inference_steps=2)[0] for preset in ("balanced", "fast")]
    assert np.array_equal(before, during) and len(list(paused)) == 5 and not pipe.get_list_adapters()


def test_first_self_attention_runs_once_for_both_guidance_branches():
    pipe, batch_sizes = make_tiny_pipeline(), []
    block = pipe.unet.down_blocks[0].attentions[0].transformer_blocks[0]
    for attention in (block.attn1, block.attn2):
        attention.to_q.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    generate_frame(pipe, num_inference_steps=1)
    assert batch_sizes == [1, 2] and "forward" not in vars(block.attn1)


def test_layer_deduplication_reduces_calls_and_preserves_output(monkeypatch):
    pipe, embeddings = make_tiny_pipeline(), []
    pipe.controlnet.controlnet_cond_embedding.conv_in.register_forward_hook(lambda *_: embeddings.append(1))

    def count_embeddings():
        embeddings.clear()
        return generate_frame(pipe, num_inference_steps=3)[0], len(embeddings)

    deduplicated = count_embeddings()
    monkeypatch.setattr(controlnet_painter, "deduplicate_layer_calls", lambda *_: nullcontext())
    baseline = count_embeddings()
    assert np.abs(deduplicated[0] - baseline[0]).max() < 1.5 / 255 and (deduplicated[0] != baseline[0]).mean() < 0.01
    assert (deduplicated[1], baseline[1]) == (1, 3)


@pytest.mark.parametrize(("preset", "batch_size"), [*((preset, 1) for preset in PRESETS), ("balanced", 2)])
def test_denoising_loop_never_synchronizes(preset, batch_size):
    """Tensors on the device "meta" have no values, so reading one raises."""
    dtype, steps = torch.float16, []
    pipe = make_tiny_pipeline().to("meta", dtype)
    sampler = select_sampler(pipe, PRESETS[preset], None, None)._replace(steps=4)
    options = GenerationOptions(callback_on_step_end=lambda _, step, *__: steps.append(step) or {})
    config = DenoisingConfig(options, sampler, [ControlSchedule(1, 0, 1)])
    text = torch.empty(1, 77, TEXT_EMBEDDING_SIZE, device="meta", dtype=dtype)
    pipe._interrupt, pipe.scheduler = False, sampler.scheduler
    image, mask = np.zeros((32, 32, 3), np.uint8), torch.eye(32, dtype=torch.bool)[None, None]
    request = PaintRequest(0, image, image, *[np.eye(32, dtype=bool)] * 3, Shot(0, 0, image))
    prepared = PreparedRequest(request, None, image, mask, mask, [torch.empty(1, 3, 32, 32)], "", torch.Generator())
    latents = pipe.denoise_latents([prepared] * batch_size, (text, text), config, predict_noise)
    assert (latents.dtype, len(steps)) == (dtype, sampler.steps)


def test_flow_estimation_and_refinement_never_synchronize():
    motion = MotionEstimator(FlowFormer().to("meta"), PRESETS["balanced"], torch.device("meta"))
    keyframe, *frames = read_frames(CLIP[:3], None, feather=0, max_area=10**6)
    assert [field.flow.shape for _, field in motion.track_frames(keyframe, frames)] == [(1, 2, 32, 48)] * 2


def test_operation_and_synchronization_counts_per_frame_are_bounded():
    torch.manual_seed(0)
    video, flow = np.repeat(make_paired_clips(1, size=(64, 40))[0], 25, axis=0), FlowFormer(tolerance=0).eval()
    with OperationCounter() as count:
        kinds = "".join(
            frame.kind for frame in propagate(video, painter=lambda request: request.source, gop_size=12, flow=flow)
        )
    assert kinds == "I" + 2 * (11 * "B" + "P")
    assert count.counts_by_name.total() <= 1200 * len(video) and count.sync_count <= 1.5 * len(video)


def test_controlnet_is_offloaded_before_decoding():
    pipe, events = make_tiny_pipeline(), []
    pipe.enable_model_cpu_offload(device="cpu")
    for hook in pipe._all_hooks:
        hook.offload = lambda model=hook.model: events.append(model)
    pipe.controlnet.register_forward_hook(lambda *_: events.clear())
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: events.append("decoding"))
    generate_frame(pipe, num_inference_steps=1)
    assert pipe.controlnet in events[: events.index("decoding")]


def test_flow_network_resolution_and_iterations_depend_on_preset():
    flow, decoder_calls = RaftFlow(iterations=14, tolerance=0).eval(), {}
    decode = flow._decode
    clip = make_paired_clips(2, size=(384, 256))[0]
    for preset in ("balanced", "paper"):

        def record_decode(costs, context, iterations, preset=preset):
            decoder_calls[preset] = len(costs), iterations
            return decode(costs, context, 1)

        flow._decode = record_decode
        list(propagate(clip, keyframes={0: clip[0]}, flow=flow, preset=preset))
    assert decoder_calls == {"balanced": (2 * 24 * 16, 12), "paper": (2 * 48 * 32, 14)}  # both directions


def test_second_run_reads_flow_from_cache(tmp_path, monkeypatch):
    calls, estimate = [], DisFlow.estimate_both_ways
    monkeypatch.setattr(DisFlow, "estimate_both_ways", lambda *pair: calls.extend(pair[1]) or estimate(*pair))

    def count_estimates(flow):
        calls.clear()
        return np.stack([frame.image for frame in propagate(CLIP, keyframes={0: 255 - CLIP[0]}, flow=flow)]), len(calls)

    baseline, _ = count_estimates(DisFlow())
    for expected_count in (5, 0):
        frames, count = count_estimates(CachedFlow(DisFlow(), tmp_path))
        assert count == expected_count and np.array_equal(frames, baseline)
    next(tmp_path.iterdir()).write_bytes(b"corrupt")
    assert count_estimates(CachedFlow(DisFlow(), tmp_path))[1] == 1
    assert count_estimates(CachedFlow(DisFlow(patch_stride=4), tmp_path))[1] == 5
