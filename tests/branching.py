"""Episodes that share prefixes and have branches, and what each of their tokens follows."""

from archspan.batch.episode import Branch, Episode, Prompt


def contexts(episode):
    """For each response token, all the ids before it in its sequence."""
    parents, prompt = dict(episode.branches), episode.prompt.ids.tolist()
    through = [prompt[: index + 1] for index in range(len(prompt))]
    found, context = [], prompt
    for index, token in enumerate(episode.response_ids.tolist()):
        if index in parents:
            context = through[parents[index]] if parents[index] >= 0 else []
        found.append(context)
        context = [*context, token]
        through.append(context)
    return found


def random_episodes(rng, prompts=5, branches=3):
    """Of few words, so that sequences also agree by chance. Each starts with a part of an earlier one."""

    def words(most):
        return rng.choices(range(1, 4), k=rng.choice([1, rng.randint(1, 5), rng.randint(1, most)]))

    def start_of(earlier):
        ids = rng.choice(earlier)
        return ids[: rng.choice([len(ids), rng.randint(0, len(ids))])]

    episodes, sequences = [], [[], rng.choices(range(1, 4), k=260)]
    for _ in range(rng.randint(1, prompts)):
        prompt, responses = Prompt(start_of(sequences) + words(80)), [[]]
        for _ in range(rng.randint(1, 3)):
            ids = start_of(responses) + words(90)
            mask = [rng.random() < 0.8 for _ in ids]
            starts = sorted(rng.sample(range(len(ids)), min(len(ids), rng.randint(0, branches))))
            forks = []
            for start in starts:
                last = len(prompt.ids) + start - 1
                forks.append(
                    Branch(start, rng.choice([-1, last, rng.randint(0, last), rng.randint(0, last)]))
                )
                mask[start] &= forks[-1].parent >= 0
            episodes.append(Episode(prompt, ids, mask, branches=forks))
            responses.append(ids)
            sequences.append(prompt.ids.tolist() + ids)
    rng.shuffle(episodes)
    return episodes
