import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ophtha_daemon.core.names import build_name_key, parse_search_terms

JAPANESE = "Yamada^Tarou=山田^太郎=やまだ^たろう"


def is_match(name, text):
    key = build_name_key(name)
    return all(any(spelling in key for spelling in spellings) for spellings in parse_search_terms(text))


@pytest.mark.parametrize(
    ("name", "searches"),
    [
        (JAPANESE, "山田太郎|太郎山田|山田\u3000太郎|太郎 山田|山田^太郎|ヤマダタロウ|ﾀﾛｳ ﾔﾏﾀﾞ|tarou yamada"),
        (JAPANESE, "\uff39\uff41\uff4d\uff41\uff44\uff41|やまだたろう|山田 tarou"),
        ("ｼﾖｳｼﾞ^ｼﾞﾕﾝ", "しょうじじゅん|ジュン"),
        ("山田\u3000太郎", "山田太郎|太郎山田"),
        ("山田太郎", "太郎 山田"),
        ("葛\U000e0100西^花子^^^様", "葛西花子|花子葛西"),
        ("Hong^Gildong=洪^吉洞=홍^길동", "홍길동|길동 홍|洪吉洞"),
        ("Wang^Xiao Dong=王^小東=", "王小東|xiaodong wang"),
        ("Kjær^Søren", "soren|soeren|SØREN|kjaer|kjar"),
        ("Wójcik^Łukasz", "lukasz wojcik"),
        ("Đặng^Thị", "dang|Đặng|thi"),
        ("Đorđević^Ana", "djordjevic|dordevic"),
        ("Yıldız^İpek", "yildiz|YILDIZ|ipek|İPEK"),  # noqa: RUF001
        ("Weiß^Jürgen", "weiss|WEIẞ|jurgen|juergen|ju\u0308rgen"),
        ("Mueller^Aase", "müller|muller|åse"),
        ("Þórðarson^Ħanna", "thordarson hanna"),
        ("O'Neill^Anne-Marie", "oneill|o\u2019neill|o\u02bcneill|o neill|annemarie|marie"),
        ("Παπαδόπουλος^Νίκος", "ΝΙΚΟΣ|παπαδοπουλος"),
        ("Ёлкин^Пётр", "петр елкин"),
        ("\u0643\u0631\u064a\u0645\u064a", "\u06a9\u0631\u06cc\u0645\u06cc"),
        ("शर्मा^राम", "राम शर्मा"),
    ],
)
def test_names_match_as_typed(name, searches):
    assert [text for text in searches.split("|") if not is_match(name, text)] == []


@pytest.mark.parametrize(
    ("name", "text"),
    [(JAPANESE, "田山"), (JAPANESE, "山田次郎"), ("임^길동", "이"), ("Ivan^Novak", "ann"), ("मीरा", "राम")],
)
def test_other_names_do_not_match(name, text):
    assert not is_match(name, text)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text())
def test_a_name_matches_itself(name):
    assert is_match(name, name)
