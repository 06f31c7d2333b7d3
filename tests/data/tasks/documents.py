"""The documents of three small tasks for lm-evaluation-harness. A language model wrote them."""

import datasets

# The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Rome", "the port of Marseille"],
    "Which gas do plants take from the air?": ["carbon dioxide", "helium", "pure oxygen", "neon"],
    "How many legs has a spider?": ["eight", "six", "four", "twenty-two"],
    "What do bees make?": ["honey", "milk", "silk thread for cloth", "paper"],
    "Which planet is nearest to the Sun?": ["Mercury", "Venus", "Neptune", "Mars"],
    "What does ice become when it melts?": ["liquid water", "steam", "dry sand", "salt"],
    "Which word is French for coffee?": ["café", "thé", "咖啡", "œuf"],
    "What is seven times eight?": ["56", "54", "64", "15"],
    "A train leaves at nine in the morning, stops for half an hour at a junction in the hills, and reaches "
    "the coast after three hours of travel, not counting that stop. When does it arrive?": [
        "at half past twelve",
        "at noon",
        "at eleven",
        "on the next day",
    ],
    "Who wrote Hamlet?": ["William Shakespeare", "Jane Austen", "Homer", "Charles Dickens"],
}
PASSAGES = [
    "The ferry left before dawn. By the time the fog had lifted, the island was a grey line astern, and the "
    "cook had already burnt the first tray of rolls. Nobody complained, since nobody was awake but the mate, "
    "who ate three of them and wrote in the log that the wind was light, the sea calm, and breakfast late. "
    "At noon they met the mail boat, and the two crews traded newspapers for apples.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Yes",
]


def questions(**_):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    return {"train": datasets.Dataset.from_list(rows[:2]), "test": datasets.Dataset.from_list(rows[2:])}


def passages(**_):
    return {"test": datasets.Dataset.from_dict({"text": PASSAGES})}
