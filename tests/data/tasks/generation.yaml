task: local_generation
custom_dataset: !function documents.questions
training_split: train
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{choices[0]}}"
generation_kwargs: {until: ["\n", ".", "Question:"], do_sample: false, max_gen_toks: 12}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true, regexes_to_ignore: ["^ "]}
