import torch

from megatron_lite.backends.language_model import LanguageModel


class ScriptedModel(LanguageModel):
    """Stands in for a model that knows the answers: `network` maps ids to those that follow."""

    def logits(self, tokens):
        raise NotImplementedError

    def as_trained(self):
        raise NotImplementedError

    def fingerprint(self):
        return "scripted"

    def extend(self, inputs, steps, choose):
        scripts = [[*self.network(tokens), self.tokenizer.eod_id] for tokens in inputs]
        rows = list(range(len(inputs)))
        for step in range(steps):
            logits = torch.zeros(len(rows), self.vocab_size)
            logits[range(len(rows)), [scripts[row][step] for row in rows]] = 100
            if not (rows := choose(rows, logits)[1]):
                return


def scripted(tokenizer, script):
    ends = frozenset([tokenizer.eod_id])
    cpu = torch.device("cpu")
    return ScriptedModel("scripted", script, tokenizer, cpu, tokenizer.vocab_size, None, ends)
