task: local_choice
custom_dataset: !function documents.questions
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: 0
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
  # Also asks for each choice with no context.
  - {metric: acc_mutual_info, aggregation: mean, higher_is_better: true}
