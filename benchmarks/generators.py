"""The text generators behind one interface: from a prompt and a count to an iterator of tokens.

Run as a program, it generates in a new process, which imports only the engine that it measures.
"""

import json
import sys
import time

from benchmarks.probes import peak_mebibytes

GENAI = "GenAI"


class Benday:
    def __init__(self, folder, threads):
        import benday

        self._generator = benday.TextGenerator(folder, threads)

    def tokens(self, prompt, count):
        return self._generator.tokens(prompt, count, stop_tokens=())

    def weight_bytes(self):
        """Those that the products of one token read."""
        next(self.tokens([1], 1))
        kernels = self._generator._decoder.session.program.kernels
        return sum(kernel.bytes for kernel in kernels if kernel.kind == "matmul")


class Genai:
    def __init__(self, folder, threads):
        import onnxruntime_genai

        self._library = onnxruntime_genai
        config = onnxruntime_genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = onnxruntime_genai.Model(config)

    def _after(self, prompt, count):
        settings, length = self._library.GeneratorParams(self._model), len(prompt) + count
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = self._library.Generator(self._model, settings)
        generator.append_tokens(prompt)
        return generator

    def tokens(self, prompt, count):
        generator = self._after(prompt, count)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def check(self, prompt, tokens):
        """Each token must be its own choice, or nearly: the engines round to int8 differently."""
        generator = self._after(prompt, len(tokens) + 1)
        for step, token in enumerate(tokens):
            logits = generator.get_logits()[0, -1]
            shortfall = (logits.max() - logits[token]) / logits.std()
            assert shortfall < 0.3, f"token {step} is {shortfall:.2f} deviations below the best"
            generator.append_tokens([token])


ENGINES = {"Benday": Benday, GENAI: Genai}

if __name__ == "__main__":
    engine, folder, threads, prompt, count = json.loads(sys.argv[1])
    tokens = list(ENGINES[engine](folder, threads).tokens(prompt, count))
    print(json.dumps([time.monotonic(), peak_mebibytes(), tokens]))
