"""An extension of vLLM's worker, for a server with dummy weights.

Those weights are so small that the projector's bias is nearly all of every video token. A GPU multiplies equal rows
with less energy than varied ones, so such tokens are cheaper than text, as a trained model's are not.
"""

import re
from typing import Any

import torch


class Weights:
    @torch.inference_mode()
    def vary_video_tokens(self: Any) -> dict[str, int]:
        """Give the tower and the projector random weights that keep patches apart."""
        model = self.get_model()
        vision, varied = model.config.vision_config, 0
        torch.manual_seed(0)
        # At full strength, a deep stack of random layers also ends with every token alike.
        branch = (2 * (getattr(vision, "depth", None) or vision.num_hidden_layers)) ** -0.5
        for name, weights in model.named_parameters():
            if not name.startswith(("visual.", "vision_tower.", "multi_modal_projector.")):
                continue
            varied += weights.numel()
            if weights.ndim == 1:
                weights.fill_(0 if name.endswith("bias") else 1)
            elif re.search("position_embedding|pos_embed", name):
                weights.normal_()
            else:
                gain = branch if re.search(r"out_proj|attn\.proj|mlp\.(linear_)?fc2", name) else 1
                weights.normal_(std=gain * weights[0].numel() ** -0.5)
        return {"varied_weights": varied}
