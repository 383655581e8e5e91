"""`CompiledModule.generate`: checks a request against the engine's limits, and hands it to transformers."""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.common.gpu import require_gpu
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import quiet
from trt_quant.common.text import first_line
from trt_quant.data.conversations import is_conversation
from trt_quant.errors import TrtQuantError
from trt_quant.generation import prompting
from trt_quant.generation.encoding import Encoded, encode_prompts
from trt_quant.generation.finite import FiniteCheck
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner, using

DEFAULT_NEW_TOKENS = 64

# transformers' lazy imports are not thread-safe.
_PREPARING = threading.Lock()
# With the labels that some processors add, for training.
_OF_A_TOKENIZER = (
    *("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
    *("overflow_to_sample_mapping", "labels"),
)
_LONGER = "or compile with a larger max_length (--length)."


class Completion(NamedTuple):
    """A prompt and its continuation. `token_ids` are the new tokens, including the end token."""

    prompt: Any
    text: str | None
    token_ids: list[int]


def generate(
    runner: LanguageModelRunner, prompts: Any, simulate: bool, chat: bool, options: dict[str, Any]
) -> Any:
    mask, images = (options.pop(name, None) for name in ("attention_mask", "images"))
    pixels = runner.images.arguments(options)
    options = {name: value for name, value in options.items() if name not in runner.images.names}
    if prompts is None:
        prompts = options.pop("input_ids" if "input_ids" in options else "input_features", None)
    given = prompts.values() if isinstance(prompts, Mapping) else [prompts]
    request = Request(runner, simulate, options, [*given, mask, *pixels.values()])
    takes_sound = "input_features" in runner.encoder_specs
    if isinstance(prompts, Mapping):
        pixels |= runner.images.arguments(prompts)
        unread = prompts.keys() - {*_OF_A_TOKENIZER, *runner.images.names}
        if unread and runner.description.image_inputs:
            raise TrtQuantError(
                f"it does not take `{min(unread)}`", remedy="Pass only what the processor makes of images."
            )
        prompts = prompts.get("input_features", prompts)
    if getattr(prompts, "ndim", None) == 3 if takes_sound else not prompting.is_text(prompts):
        if chat or images is not None:
            raise TrtQuantError(
                "`chat` applies to text, as `images` do", remedy="Pass a text, or a list of texts."
            )
        with using(request.device):
            return request.run_tensors(prompts, mask, pixels)
    if mask is not None or pixels or options.get("return_dict_in_generate"):
        raise TrtQuantError(
            "`attention_mask`, `pixel_values` and `return_dict_in_generate` apply to token ids",
            remedy="Leave them out.",
        )
    is_one = prompting.is_one_sound(prompts) or is_conversation(prompts)
    if not is_one and not (isinstance(prompts, list | tuple) and prompts):
        raise TrtQuantError(
            f"the sounds can't be read from {prompts!r:.60}", remedy="Pass files or waveforms."
        )
    images = images if isinstance(images, list | tuple | None) else [images]
    texts = [done.text for done in request.complete([prompts] if is_one else prompts, chat, images or ())]
    return texts[0] if is_one and len(texts) == 1 else texts


class Request:
    """Generates with one compiled model and one set of options, on the GPU of the tensors in `like`."""

    def __init__(
        self,
        runner: LanguageModelRunner,
        simulate: bool,
        options: Mapping[str, Any],
        like: Sequence[Any] = (),
    ) -> None:
        self._runner, self._simulate, self._where = runner, simulate, runner.artifact.file_name
        if not simulate:
            require_gpu("generating", "Pass simulate=True (--simulate) to evaluate the network on the CPU.")
        self.device = runner.choose_device(simulate, like)
        require_packages("transformers")
        self._speech = {
            name: options[name]
            for name in prompting.SPEECH_OPTIONS
            if name in options and runner.encoder_specs
        }
        options = {name: value for name, value in options.items() if name not in self._speech}
        with _PREPARING, quiet():
            from trt_quant.generation.adapter import GenerationAdapter
            from trt_quant.generation.sampling import SETTINGS, read_options, warn_of_ignored

            self._tokenizer = runner.tokenizer
            self._decoder = GenerationAdapter(self._runner, simulate, self.device)
            try:
                self._config, self._hooks = read_options(self._runner.description.generation_config, options)
            except (TypeError, ValueError) as error:
                raise _bad_option(error) from error
            given = [name for name, value in (options | self._speech).items() if value is not None]
            warn_of_ignored(runner.description.generation_config, [*SETTINGS, *given], "generate()")
        ends = self._config.eos_token_id
        self._ends = [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]
        # Padding is looked up in the embedding table too, and a plan checks no index.
        known = range(self._runner.description.vocabulary)
        self.padding = next(token for token in (self._config.pad_token_id, *self._ends, 0) if token in known)
        self._config.pad_token_id = self.padding
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            forced = options.get(name)
            if any(type(one) is int and one not in known for one in pytree.tree_leaves(forced)):
                raise TrtQuantError(
                    f"`{name}` is {forced!r:.40}, outside the model's vocabulary of {len(known)}",
                    remedy="Use the model's own tokenizer.",
                )
        self._returned = self._config.num_return_sequences or 1
        self._rows_each = max(self._config.num_beams or 1, self._returned)

    def complete(self, prompts: Sequence[Any], chat: bool, images: Sequence[Any] = ()) -> list[Completion]:
        """Continue any number of texts, conversations, lists of token ids or audio clips, in batches."""
        runner = self._runner
        # A text's completion must not depend on the lengths of the others.
        size = 1 if runner.description.counts_padding else max(runner.max_batch // self._rows_each, 1)
        takes_sound = "input_features" in runner.encoder_specs
        if takes_sound and images:
            runner.images.check_taken()
        encoded = (
            [*map(Encoded, prompts)]
            if takes_sound
            else encode_prompts(runner, self._needed_tokenizer, prompts, chat, images)
        )
        rows = [one.ids for one in encoded]
        if not runner.encoder_specs:
            self._new_tokens(max(map(len, rows)))
        completions = []
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            if runner.encoder_specs:
                inputs = (
                    prompting.sound_inputs(runner, batch)
                    if takes_sound
                    else prompting.text_inputs(runner, batch, self.padding)
                )
                ids, mask, context = self._encoded(inputs)
            else:
                ids, mask = prompting.as_batch(batch, None, self.padding)
                context = self._seen(encoded[start : start + size], ids.shape[1])
            for index, tokens in enumerate(self.run(ids, mask, context)[:, ids.shape[1] :].tolist()):
                row, tokens = index // self._returned, self._until_the_end(tokens)
                before, words = (
                    [] if runner.encoder_specs else batch[row],
                    [one for one in tokens if one not in self._ends],
                )
                tokenizer = self._needed_tokenizer() if takes_sound else self._tokenizer
                text = None if tokenizer is None else prompting.decode_after(tokenizer, before, words)
                completions.append(Completion(prompts[start + row], text, tokens))
        return completions

    def run_tensors(self, prompts: Any, mask: Any, pixels: Mapping[str, Any]) -> Any:
        """Generate from token ids or audio features, as transformers' ``generate`` does."""
        runner = self._runner
        if pixels:
            runner.images.check_taken()
        if spec := runner.encoder_specs.get("input_features"):
            return self.run(*self._encoded({"input_features": torch.as_tensor(prompts).to(spec.dtype)}))
        if runner.encoder_specs:
            return self.run(
                *self._encoded(prompting.text_inputs(runner, prompting.unpadded(prompts, mask), self.padding))
            )
        ids, mask = prompting.as_batch(prompts, mask, self.padding)
        self._check_batch(ids)
        self._new_tokens(ids.shape[1])
        return self.run(ids, mask, runner.encode_images(pixels, ids, mask, self._simulate))

    def _encoded(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, EncoderOutputs]:
        """Run the encoder. Return the decoder's first tokens and their mask, with the encoder's results."""
        context = self._runner.encode(inputs, self._simulate)
        ids = prompting.first_tokens(self._runner, context, self._simulate, self._speech)
        return ids, torch.ones_like(ids), context

    def _seen(self, prompts: Sequence[Encoded], width: int) -> EncoderOutputs:
        """Read each prompt's images apart, as they were prepared, and pad the results on the left."""
        joined: dict[str, Any] = {}
        for row, (tokens, images) in enumerate(prompts):
            ids = torch.tensor([tokens])
            own = self._runner.encode_images(images or {}, ids, torch.ones_like(ids), self._simulate).images
            for name, value in own.items():
                if name not in joined:
                    joined[name] = pytree.tree_map(
                        lambda one: one.new_zeros(len(prompts), width, *one.shape[2:]), value
                    )
                for whole, one in zip(*map(pytree.tree_leaves, (joined[name], value)), strict=True):
                    whole[row, width - len(tokens) :] = one[0]
        return EncoderOutputs(images=joined)

    def run(self, ids: Tensor, mask: Tensor, context: EncoderOutputs) -> Any:
        """Continue one batch of token ids, and return the result of transformers' ``generate``."""
        from trt_quant.generation.adapter import CacheAdapter

        self._check_batch(ids)
        config, decoder = copy.deepcopy(self._config), self._decoder
        config.max_new_tokens = self._new_tokens(ids.shape[1])
        decoder.context, decoder.check = context, FiniteCheck(config, "streamer" in self._hooks)
        try:
            with self._runner.borrow_memory(self.device) as decoder.memory:
                result = decoder.generate(
                    ids.to(self.device),
                    config,
                    attention_mask=mask.to(self.device),
                    past_key_values=CacheAdapter(),
                    **self._hooks,
                    **({"tokenizer": self._needed_tokenizer()} if config.stop_strings else {}),
                )
        except (TypeError, ValueError) as error:
            raise _bad_option(error) from error
        decoder.check.finish()
        return result

    def _needed_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise TrtQuantError(
                "it has no tokenizer, so it takes only token ids",
                where=self._where,
                remedy="Pass token ids (--token-ids), or compile a checkpoint that has a tokenizer.",
            )
        return self._tokenizer

    def _until_the_end(self, tokens: list[int]) -> list[int]:
        """Remove the padding that follows the end of a finished row."""
        text = list(itertools.takewhile(lambda token: token not in self._ends, tokens))
        if len(text) < len(tokens):
            return tokens[: len(text) + 1]
        while self._config.stop_strings and text and text[-1] == self.padding:
            text.pop()
        return text

    def _new_tokens(self, prompt_length: int) -> int:
        limit, asked = self._runner.max_length, self._config.max_new_tokens
        room = limit - prompt_length
        if room < 1:
            raise TrtQuantError(
                f"the prompt has {prompt_length} tokens, but the compiled length is {limit}, "
                "new tokens included",
                where=self._where,
                remedy=f"Shorten the prompt, {_LONGER}",
            )
        if asked is not None and asked > room:
            raise TrtQuantError(
                f"a prompt of {prompt_length} tokens and {asked} new ones exceed the compiled length "
                f"of {limit}",
                where=self._where,
                remedy=f"Ask for at most {room} new tokens, {_LONGER}",
            )
        return asked or min(DEFAULT_NEW_TOKENS, room)

    def _check_batch(self, ids: Tensor) -> None:
        if (rows := len(ids) * self._rows_each) > self._runner.max_batch:
            raise TrtQuantError(
                f"this takes {rows} sequences at once, beams included, but the compiled batch is "
                f"{self._runner.max_batch}",
                where=self._where,
                remedy="Ask for fewer, or compile with a larger max_batch (--batch).",
            )
        vocabulary = self._runner.description.vocabulary
        if len(foreign := ids[(ids < 0) | (ids >= vocabulary)]):
            raise TrtQuantError(
                f"the token {int(foreign[0])} is outside the model's vocabulary of {vocabulary}",
                where=self._where,
                remedy="Use the model's own tokenizer.",
            )


def _bad_option(error: Exception) -> TrtQuantError:
    return TrtQuantError(
        f"transformers refuses the generation options ({first_line(error)})", remedy="Correct that option."
    )
