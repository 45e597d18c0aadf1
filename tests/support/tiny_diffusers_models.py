"""Tiny random models of SDXL, FLUX.2 [klein] and Qwen-Image-Edit, in diffusers' real classes."""

import safetensors.torch
import torch

from tests.support.tiny_hub_models import (
    CLIP_VOCABULARY,
    LDM_UNET_NAMES,
    LDM_VAE_NAMES,
    add_variants,
    convert_to_ldm_tensors,
    make_controlnet_from_unet,
    make_tiny_vae,
    serialize_models,
)

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
SDXL_CANNY = "diffusers/controlnet-canny-sdxl-1.0"
KLEIN = "black-forest-labs/FLUX.2-klein-4B"
QWEN = "Qwen/Qwen-Image-Edit"
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TOKENS += ["<|video_pad|>"]


def build_diffusers_repos():
    """Return {id: {path: bytes}}. As on the Hub, every index names the family's base pipeline class."""
    pipe = make_tiny_sdxl()
    return {
        SDXL: add_variants(serialize_models(pipe)),
        SDXL_CANNY: add_variants(serialize_models(make_controlnet_from_unet(pipe))),
        KLEIN: serialize_models(make_tiny_klein()),
        QWEN: serialize_models(make_tiny_qwen()),
    }


def make_tiny_sdxl():
    from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    torch.manual_seed(0)
    text_config = {"vocab_size": len(CLIP_VOCABULARY), "bos_token_id": 0, "eos_token_id": 1, "intermediate_size": 8}
    text_config |= {"projection_dim": 12, "num_attention_heads": 2}
    return StableDiffusionXLPipeline(
        vae=make_tiny_vae(),
        text_encoder=CLIPTextModel(CLIPTextConfig(hidden_size=4, num_hidden_layers=2, **text_config)),
        # diffusers detects an SDXL single-file checkpoint by a key of the tenth layer.
        text_encoder_2=CLIPTextModelWithProjection(CLIPTextConfig(hidden_size=12, num_hidden_layers=10, **text_config)),
        tokenizer=CLIPTokenizer(CLIP_VOCABULARY, [], model_max_length=77),
        tokenizer_2=CLIPTokenizer(CLIP_VOCABULARY, [], model_max_length=77),
        unet=UNet2DConditionModel(
            sample_size=8,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=[8, 16],
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=16,
            addition_embed_type="text_time",
            addition_time_embed_dim=2,
            projection_class_embeddings_input_dim=6 * 2 + 12,
        ),
        scheduler=EulerDiscreteScheduler(1000, 0.00085, 0.012, "scaled_linear", steps_offset=1),
    )


LDM_OPEN_CLIP_NAMES = {
    r"^(text_model\.)?": "conditioner.embedders.1.model.",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    r"layer_norm(\d)": r"ln_\1",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def serialize_sdxl_single_file():
    """Serialize `make_tiny_sdxl()` as a single-file checkpoint."""
    pipe = make_tiny_sdxl()
    embedding_names = {"add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2"}
    tensors = convert_to_ldm_tensors(
        (pipe.unet, embedding_names | LDM_UNET_NAMES),
        (pipe.vae, LDM_VAE_NAMES),
        (pipe.text_encoder, {r"^(text_model\.)?": "conditioner.embedders.0.transformer.text_model."}),
        (pipe.text_encoder_2, LDM_OPEN_CLIP_NAMES),
    )
    for name in [name for name in tensors if "resblocks" in name and ".q_proj." in name]:
        projections = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(projections)
    name = "conditioner.embedders.1.model.text_projection"
    tensors[name] = tensors.pop(f"{name}.weight").T.contiguous()
    return safetensors.torch.save(tensors)


def _make_qwen_tokenizer():
    """One token per byte, so that Qwen's system prompt is still longer than the 64 tokens that are dropped."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {token: token_id for token_id, token in enumerate([*QWEN_TOKENS, *sorted(ByteLevel.alphabet())])}
    tokenizer = Qwen2Tokenizer(vocabulary, [], extra_special_tokens=QWEN_TOKENS[1:])
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    return tokenizer


def make_tiny_klein():
    from diffusers import (
        AutoencoderKLFlux2,
        FlowMatchEulerDiscreteScheduler,
        Flux2KleinPipeline,
        Flux2Transformer2DModel,
    )
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    tokenizer = _make_qwen_tokenizer()
    attention_config = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}
    # The pipeline reads layers 9, 18 and 27.
    text_config = Qwen3Config(
        vocab_size=len(tokenizer), hidden_size=4, intermediate_size=4, num_hidden_layers=27, **attention_config
    )
    text_config.initializer_range = 0.5
    return Flux2KleinPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=AutoencoderKLFlux2(block_out_channels=[8] * 4, layers_per_block=1, latent_channels=4, norm_num_groups=2),
        text_encoder=Qwen3ForCausalLM(text_config),
        tokenizer=tokenizer,
        transformer=Flux2Transformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=12,
            timestep_guidance_channels=8,
            axes_dims_rope=[2, 2, 2, 2],
            guidance_embeds=False,
        ),
        is_distilled=True,
    )


def make_tiny_qwen():
    from diffusers import (
        AutoencoderKLQwenImage,
        FlowMatchEulerDiscreteScheduler,
        QwenImageEditPipeline,
        QwenImageTransformer2DModel,
    )
    from transformers import (
        Qwen2_5_VLConfig,
        Qwen2_5_VLForConditionalGeneration,
        Qwen2VLImageProcessor,
        Qwen2VLProcessor,
        Qwen2VLVideoProcessor,
    )

    torch.manual_seed(0)
    tokenizer = _make_qwen_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    text_config = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    text_config |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.5}
    config = Qwen2_5_VLConfig(
        text_config=sizes | text_config,
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "fullatt_block_indexes": [0]},
        **{"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6},
    )
    return QwenImageEditPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=AutoencoderKLQwenImage(
            base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
        ),
        text_encoder=Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        processor=Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()),
        transformer=QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=16,
            axes_dims_rope=(4, 2, 2),
        ),
    )
