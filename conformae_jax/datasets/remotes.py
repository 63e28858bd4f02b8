"""The URLs and checksums of the files of the named data sets."""

from conformae_jax.datasets.downloads import Remote

_HOST = "https://raw.githubusercontent.com"
_CONVE = f"{_HOST}/TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca"
_CODEX = f"{_HOST}/tsafavi/codex/3132e426c2a6b643b70bad679905a3a6270be440"
_VILLMOW = f"{_HOST}/villmow/datasets_knowledge_embedding/9e392453d6804d1f51c13e5650ae58ed48b638d5"
_KG_BERT = f"{_HOST}/yao8839836/kg-bert/0b8f625108efcb9b43603b6840f2548ff3d3c973"
_TKRL = f"{_HOST}/XiwenLuo2003/TKRL_Reproduction/0831313236fecf62fe3410a6b511dc916a78c4b9"
_TROVE = f"{_HOST}/som-shahlab/trove/1468a068ca7f30ecb2f6e2cb4648717d625e2427"

# For each upstream directory: the local path of each file, and its SHA-256 checksum.
_CHECKSUMS = {
    _CONVE: {
        "umls.tar.gz": "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd",
        "WN18RR.tar.gz": "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060",
        "FB15k-237.tar.gz": "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8",
        "kinship.tar.gz": "a3cb9ca67213eb38133aebc12901195e283d844ebd59f1a6cbf2d4fa12ced4e6",
        "nations.tar.gz": "feb3e3e027103089934ea7dfb67d2048d8a43e65d6757a86f2e037acb66f640b",
    },
    f"{_CODEX}/data/triples/codex-s": {
        "codex-s/train.txt": "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
        "codex-s/valid.txt": "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
        "codex-s/test.txt": "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
    },
    f"{_VILLMOW}/WN18RR/text": {
        "wn18rr-text/train.txt": "a35aca3c963b71b8efa935c172bf07afe4472655552a0ad8d3b396b4154f1f29",
        "wn18rr-text/valid.txt": "2c71419fcd86a1720020a8709ab3e8bbb6e0d097a8abce41135fe4c43fec5f84",
        "wn18rr-text/test.txt": "80cfa61fe62ba084f58de42d8d0b384dc8b76bcd2ef7065b1a292a1e72b44c33",
    },
    f"{_VILLMOW}/FB15k-237": {
        "entity2wikidata.json": "80e74bb002fb9ca0ecd3d63879a3a51121db855d312a101917a1ffb6aed2fea9",
    },
    f"{_KG_BERT}/data/FB15k-237": {
        "FB15k_mid2name.txt": "4da94b8059a83bc7e08c832f573d34221d38e85030576e332a0d0e9726d13d73",
    },
    f"{_TKRL}/data": {
        "entity2type.txt": "fec80a263fb01ca9c6f6eb888608e96526be87dcca5cd49811e7005ea92dc36f",
    },
    f"{_TROVE}/data": {
        "SemGroups.txt": "233cb5a2ac6d7545b96e625aefe2553dd0108ffd7bc434c91a79f0b614d65890",
    },
    f"{_CODEX}/data/types": {
        "codex-s/entity2types.json": (
            "9c3797961498fc312a6d62c798b250c3ad501578a8ac07c0829a2862c627a878"
        ),
    },
    f"{_CODEX}/data/types/en": {
        "codex-s/types.json": "2934c3bac72fd9e7dc8a6452a84845e8fa232264aaa505c4b81cad2b0e7c5626",
    },
}
REMOTES = {
    name: Remote(name, f"{directory_url}/{name.rpartition('/')[2]}", sha256)
    for directory_url, checksums in _CHECKSUMS.items()
    for name, sha256 in checksums.items()
}
