"""BM25 finds the words of scripts that mark them in other ways than English does."""

import unicodedata

import pytest

from prefetch_rag.corpus.keywords import Keywords
from prefetch_rag.util.words import WORD


@pytest.mark.parametrize(
    ("query", "right", "wrong"),
    [
        ("부산 등대", "부산의 등대는 오래되었다", "대부분의 산은 등산하기 좋다"),
        (unicodedata.normalize("NFD", "등대"), "부산의 등대는", "서울의 공원은"),
        ("รถไฟ", "สถานีรถไฟอยู่ใกล้ตลาด", "รถยนต์มีไฟหน้าสว่าง"),
        ("ລົດໄຟ", "ສະຖານີລົດໄຟໃໝ່", "ລົດຄັນນີ້ມີໄຟສະຫວ່າງ"),
        ("किला", "यह किला बहुत पुराना है", "केला कल काला"),
        ("கடல்", "இது பெரிய கடல் ஆகும்", "கூடல் கடை"),
        ("上海", "上海有港口", "海上有船"),
        ("كتب", "كَتَبَ الولد", "قرأ الولد"),
        ("منارة", "افتتحت المنارة أمس", "افتتحت المدرسة أمس"),
        ("cafe istanbul", "Café İstanbul", "Tea in Ankara"),
        ("bán", "bán cá", "bàn gỗ"),
        ("ΦΑΡΟΣ", "φάρος ψηλός", "λιμάνι μικρό"),
        ("STRASSE 12", "Die Straße \uff11\uff12", "Die Gasse 21"),
    ],
)
def test_the_text_with_the_word_ranks_first(query, right, wrong):
    keywords = Keywords.build([("wrong", wrong), ("right", right), ("other", "Plain words")])
    assert keywords.search(query, 1) == ["right"]


def test_a_word_keeps_its_vowel_signs():
    assert WORD.findall("यह किला, 東京 Zu\u0308rich") == ["यह", "किला", "東", "京", "Zu\u0308rich"]
