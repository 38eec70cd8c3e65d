"""The promise to users' programs: these names and parameters stay. Keywords may be added."""

import inspect
from importlib import import_module
from operator import attrgetter

import pytest

import cyops

FUSED = "is_reverse=False gate_activation='sigmoid' use_seq=None use_mkldnn=None"
LSTM = (
    "x lod weight_x weight_h bias h0=None c0=None * use_peepholes=None cell_activation='tanh' "
    f"candidate_activation='tanh' {FUSED}"
)
GRU = f"x lod weight_x weight_h bias=None h0=None * origin_mode=False activation='tanh' {FUSED}"
RNN = (
    "* hidden_size num_layers=1 bidirectional=False bias=True batch_first=False nonlinearity='tanh'"
)
ROW_CONV = "x lod weight * past=0 batch_first=False out=None accumulate=False"
CTC = "logits lod labels label_lod * blank=0 zero_infinity=False"
CRF = "transitions * start=None end=None batch_first=False"
SCAN = "a b lod=None state=None * reverse=False batch_first=False"
SELECTIVE = (
    "u lod delta A B C * D=None z=None delta_bias=None delta_softplus=False state=None "
    "batch_first=False"
)
LAYER = (
    "input_size hidden_size num_layers=1 * bidirectional=False reverse=False bias=True "
    "activations=None clip=None dtype rng=None weight_dtype=None input_dtype=None"
)
DENSE = "* bias=True activation=None dtype rng=None"
WINDOWS = "stride=1 padding=0 dilation=1"
SIGNATURES = {
    "LoD": "lengths",
    "LoD.from_offsets": "offsets",
    "pack": "arrays",
    "unpack": "x lod",
    "pad": "x lod * batch_first=False value=0",
    "unpad": "padded lod * batch_first=False",
    "fusion_lstm": LSTM,
    "fusion_lstm_grad": f"grad_hidden {LSTM} grad_cell=None",
    "fusion_gru": GRU,
    "fusion_gru_grad": f"grad_hidden {GRU}",
    "rnn": f"x hx flatten_weights {RNN}",
    "rnn_grad": f"grad_out grad_hy x hx flatten_weights reserve_space {RNN}",
    "row_conv": ROW_CONV,
    "row_conv_grad": f"grad_out {ROW_CONV}",
    "log_softmax": "x axis=-1 * bfloat16=False out=None",
    "log_softmax_grad": "grad_out y axis=-1 * bfloat16=False out=None",
    "to_bfloat16": "x",
    "from_bfloat16": "bits",
    "reshape": "x shape * inplace=False",
    "reshape_grad": "grad_out x_shape * inplace=False",
    "crf_loss": f"emissions lod tags {CRF}",
    "crf_loss_and_grad": f"emissions lod tags {CRF}",
    "crf_marginals": f"emissions lod {CRF}",
    "crf_decode": f"emissions lod {CRF}",
    "CRFGradients": "emissions transitions start end",
    "linear_scan": SCAN,
    "linear_scan_grad": f"grad_y {SCAN} grad_state=None",
    "LinearScanGradients": "a b state",
    "selective_scan": SELECTIVE,
    "selective_scan_grad": f"grad_y {SELECTIVE} grad_state=None",
    "SelectiveScanGradients": "u delta A B C D z delta_bias state",
    "ctc_loss": CTC,
    "ctc_loss_and_grad": CTC,
    "ctc_align": "logits lod labels label_lod * blank=0",
    "CTCAlignment": "start stop confidence log_prob",
    "CTCDecoder": (
        "tokens * blank=0 lm=None lm_weight=0.5 word_bonus=1.5 beam=100 hotwords=() "
        "hotword_weight=7.0 unknown_penalty=1.0 beam_threshold=8.0 token_beam=32 "
        "token_threshold=5.0"
    ),
    "CTCDecoder.__call__": "self logits lod=None * nbest=1",
    "CTCDecoder.stream": "self",
    "CTCDecoderStream": "decoder",
    "CTCDecoderStream.push": "self logits",
    "CTCDecoderStream.flush": "self nbest=1",
    "CTCHypothesis": "text score labels words",
    "CTCWord": "text start stop confidence",
    "NGramModel": "path",
    "NGramModel.score": "self words",
    "ctc_greedy_decode": "logits lod=None * blank=0",
    "LSTM": f"{LAYER} proj_size=0 peepholes=False",
    "GRU": f"{LAYER} reset_after=True",
    "RNN": f"{LAYER} nonlinearity='tanh'",
    "LSTM.from_torch": "state_dict * prefix=''",
    "RNN.from_torch": "state_dict * nonlinearity prefix=''",
    "LSTM.from_onnx": "W R B=None P=None",
    "LSTM.from_keras": "weights * keras_version=None",
    "LSTM.__call__": "self x lod=None state=None * batch_first=False",
    "LSTM.vjp": "self x lod=None state=None * batch_first=False precision=None",
    "LSTM.step": "self x state * streams=None",
    "LSTM.quantize": "self dtype * input_dtype=None",
    "LSTM.zero_state": "self batch",
    "LSTM.load_state_dict": "self mapping",
    "LSTM.save": "self path",
    "Linear": f"in_features out_features {DENSE} weight_dtype=None",
    "Linear.from_torch": "state_dict * prefix='' activation=None",
    "Linear.__call__": "self x",
    "Linear.vjp": "self x",
    "Linear.quantize": "self dtype",
    "Conv1d": f"in_channels out_channels kernel_size {DENSE} {WINDOWS}",
    "Conv1d.from_torch": f"state_dict * prefix='' activation=None {WINDOWS}",
    "Conv1d.__call__": "self x lod=None * batch_first=False",
    "Conv1d.vjp": "self x lod=None * batch_first=False",
    "Conv1d.stream": "self",
    "Conv1dStream": "layer",
    "Conv1dStream.push": "self x",
    "DenseGradients": "x weights",
    "save": "path model",
    "load": "path",
    "load_onnx": "path",
    "RowConvStream": "weight * past=0",
    "RowConvStream.push": "self x",
    "set_num_threads": "n",
    "get_num_threads": "",
    "show_config": "",
    "enable": "precision=None",
    "disable": "",
    "profile": "",
    "FusionLSTMGradients": "x weight_x weight_h bias h0 c0",
    "FusionGRUGradients": "x weight_x weight_h bias h0",
    "RNNGradients": "x hx flatten_weights",
    "RowConvGradients": "x weight",
    "LayerGradients": "x state weights",
}


FORWARD = "self input hx=None * lengths=None"
DOORS = {
    "torch": {
        "convert": "model * subclasses=None precision=None",
        "quantize": "model dtype * input_dtype=None subclasses=None linear=False",
        "scan": "step state xs * lengths=None reverse=False batch_first=False",
        "compare": "model run",
        "revert": "model",
        "LSTM.forward": FORWARD,
        "GRU.forward": FORWARD,
        "RNN.forward": FORWARD,
        "CTCLoss.forward": "self log_probs targets input_lengths target_lengths",
        "CRF": "num_tags batch_first=False",
        "CRF.forward": "self emissions tags mask=None reduction='sum'",
        "CRF.decode": "self emissions mask=None",
        "Mamba": (
            "d_model d_state=16 d_conv=4 expand=2 dt_rank='auto' dt_min=0.001 dt_max=0.1 "
            "dt_init='random' dt_scale=1.0 dt_init_floor=0.0001 conv_bias=True bias=False "
            "use_fast_path=True layer_idx=None device=None dtype"
        ),
        "Mamba.forward": "self hidden_states inference_params=None * lengths=None",
        "Mamba.step": "self hidden_states conv_state ssm_state=None",
        "Mamba.allocate_inference_cache": "self batch_size max_seqlen=None dtype",
        "row_conv": "x lod weight * past=0 batch_first=False",
        "ctc_loss": CTC,
        "linear_scan": SCAN,
        "selective_scan": SELECTIVE,
        "selective_scan_fn": (
            "u delta A B C D=None z=None delta_bias=None delta_softplus=False "
            "return_last_state=False"
        ),
    },
    "keras": {"convert": "model * precision=None", "revert": "model"},
}


def assert_signature(function, signature):
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]

    def written(p):
        return p.name if p.default is p.empty or p.name == "dtype" else f"{p.name}={p.default!r}"

    want_positional, _, want_keywords = signature.partition("*")
    assert [written(p) for p in positional] == want_positional.split()
    assert {written(p) for p in keywords} >= set(want_keywords.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert_signature(attrgetter(name)(cyops), SIGNATURES[name])


@pytest.mark.parametrize("framework", DOORS)
def test_the_doors_names_and_signatures(framework):
    pytest.importorskip(framework)
    door = import_module(f"cyops.{framework}")
    assert set(door.__all__) == {name.partition(".")[0] for name in DOORS[framework]}
    for name, signature in DOORS[framework].items():
        assert_signature(attrgetter(name)(door), signature)


def test_every_public_name_is_listed():
    assert set(cyops.__all__) == {name for name in SIGNATURES if "." not in name} | {"__version__"}
