"""Small trained tokenizers of each kind, saved in the ways that published ones are."""

import functools
import io
import json
import string

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CORPUS = [
    "Hello world , it 's a test . Isn't it ? They 've said: we're here!",
    "def f(x):    return x + 12  # naïve café",
    "the quick brown fox jumps over the lazy dog, 你好 0123456789",
] * 8
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def edit_json(file, **changes):
    fields = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(fields | changes))


@functools.cache
def _sentencepiece_model(model_type, dummy_prefix, normalization="identity"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type=model_type,
        vocab_size=360,
        hard_vocab_limit=False,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name=normalization,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def sentencepiece_alone(folder, model_type="bpe", dummy_prefix=True, **settings):
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model(model_type, dummy_prefix))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | SPECIAL | settings
    edit_json(folder / "tokenizer_config.json", **settings)


def llama(folder):
    sentencepiece_alone(folder, legacy=False)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def gemma(folder):
    """Its runs of ▁ are added tokens that are not special."""
    sentencepiece_alone(folder, dummy_prefix=False, tokenizer_class="GemmaTokenizer")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n", "<b>")])
    tokenizer.save_pretrained(folder)


def _trained(model, trainer, pre_tokenizer, decoder, normalizer=None, **options):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    options |= {"vocab_size": 320, "special_tokens": list(SPECIAL.values()), "show_progress": False}
    tokenizer.train_from_iterator(CORPUS, trainer(**options))
    return tokenizer


def _save(tokenizer, folder, **settings):
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL, **settings).save_pretrained(folder)


def _byte_level():
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return _trained(
        models.BPE(), trainers.BpeTrainer, pre_tokenizer, decoders.ByteLevel(), initial_alphabet=alphabet
    )


def byte_level(folder):
    _save(_byte_level(), folder)


def vocab_and_merges(folder):
    _byte_level().model.save(str(folder))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", **SPECIAL)


def metaspace(folder):
    tokenizer = _trained(
        models.Unigram(),
        trainers.UnigramTrainer,
        pre_tokenizers.Metaspace(),
        decoders.Metaspace(),
        unk_token="<unk>",
    )
    _save(tokenizer, folder, clean_up_tokenization_spaces=True)


def wordpiece(folder):
    tokenizer = _trained(
        models.WordPiece(unk_token="<unk>"),
        trainers.WordPieceTrainer,
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
        normalizers.Lowercase(),
    )
    _save(tokenizer, folder, clean_up_tokenization_spaces=True)


def word_suffixes(folder):
    tokenizer = _trained(
        models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
        trainers.BpeTrainer,
        pre_tokenizers.Whitespace(),
        decoders.BPEDecoder(),
        end_of_word_suffix="</w>",
    )
    _save(tokenizer, folder)


def _llama_with_decoder(folder, decoder):
    llama(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.decoder = decoder
    _save(tokenizer, folder)


def vocab_txt(folder):
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world", ".", "'", *letters]
    (folder / "vocab.txt").write_text("\n".join(words))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")


def sentencepiece_named(folder, file, **settings):
    (folder / file).write_bytes(_sentencepiece_model("unigram", True, normalization="nmt_nfkc"))
    edit_json(folder / "tokenizer_config.json", **settings)


KINDS = {
    "byte_level": byte_level,
    "vocab_and_merges": vocab_and_merges,
    "llama": llama,
    "gemma": gemma,
    "sentencepiece_alone": sentencepiece_alone,
    "unigram_alone": functools.partial(
        sentencepiece_alone, model_type="unigram", tokenizer_class="PreTrainedTokenizerFast"
    ),
    "code_llama": functools.partial(sentencepiece_alone, tokenizer_class="CodeLlamaTokenizer"),
    "spiece": functools.partial(
        sentencepiece_named, file="spiece.model", tokenizer_class="T5Tokenizer", extra_ids=0
    ),
    "vocab_txt": vocab_txt,
    "metaspace": metaspace,
    "wordpiece": wordpiece,
    "word_suffixes": word_suffixes,
    "no_decoder": functools.partial(_llama_with_decoder, decoder=None),
    "bytes_before_spaces": functools.partial(
        _llama_with_decoder, decoder=decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    ),
}
