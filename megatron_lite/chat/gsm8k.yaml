# Validation is held out of the training split, which leaves the test split for `evaluate gsm8k`.
id: openai/gsm8k
config: main
split: train
fields: {prompt: question, response: answer}
license: mit
source: https://github.com/openai/grade-school-math
