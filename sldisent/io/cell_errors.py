"""Table cells that hold no data: spreadsheet error values and uncalculated formulas."""

import re

# The text that the workbook readers return for a formula that has no cached result.
UNCALCULATED_FORMULA = "#UNCALCULATED!"
_FORMULA = re.compile(r'=(?:[A-Za-z][\w.]*\(.*\)|\$?[A-Z]{1,3}\$?\d+.*|".*")', re.DOTALL)

# Names are listed because a leading # also marks fingerspelled glosses, such as #JOB and #WHAT?.
_ERROR_NAMES_BY_LANGUAGE = {
    "en": "VALUE! REF! NAME? NUM! NULL! SPILL! CALC! FIELD! BLOCKED! CONNECT! BUSY! UNKNOWN! "
    "EXTERNAL! PYTHON! ERROR! GETTING_DATA",
    "cs": "NENÍ_K_DISPOZICI NEDOSTUPNÝ HODNOTA! ODKAZ! NÁZEV? NÁZOV? ČÍSLO! DĚLENÍ_NULOU!",
    "da": "VÆRDI! VERDI! REFERENCE! NAVN? NUL!",
    "de": "NV WERT! BEZUG! ZAHL! ÜBERLAUF! KALK!",
    "el": "ΤΙΜΗ! ΑΝΑΦ! ΟΝΟΜΑ? ΟΝΟΜΑ; ΑΡΙΘ! ΚΕΝΟ!",  # noqa: RUF001
    "es": "VALOR! NOMBRE? NULO! DESBORDAMIENTO!",
    "fi": "PUUTTUU PUUTTUU! ARVO! VIITTAUS! NIMI? LUKU! TYHJÄ!",
    "fr": "VALEUR! NOM? NOMBRE! EPARS! PROPAGATION!",
    "hu": "HIÁNYZIK ÉRTÉK! HIV! NÉV? SZÁM! NULLA! ZÉRÓOSZTÓ!",
    "it": "VALORE! RIF! NOME? NULLO! ESPANSIONE!",
    "nl": "WAARDE! VERW! NAAM? GETAL! LEEG! DELING.DOOR.0! OVERLOOP!",
    "pl": "ARG! ADR! NAZWA? LICZBA! ZERO!",
    "pt": "NÚM! DESPEJAR!",
    "ru": "ЗНАЧ! ССЫЛКА! ИМЯ? ЧИСЛО! ПУСТО!",
    "sv": "SAKNAS SAKNAS! VÄRDEFEL! REFERENS! NAMN? OGILTIGT! SKÄRNING!",
    "tr": "YOK DEĞER! BAŞV! AD? SAYI! BOŞ! TAŞMA!",
}
_ERROR_NAMES = frozenset(
    f"#{name}" for names in _ERROR_NAMES_BY_LANGUAGE.values() for name in names.split()
)
# Translations of #N/A, #DIV/0! and LibreOffice's Err:502, and the ### of a narrow column.
_ERROR_PATTERN = re.compile(
    r"#\w/\w!?|#\w+/0!|#{3,}"
    r"|(ERR(OR?|ORE)?|FEHLER|FOUT|FEL|FEJL|FEIL|VIRHE|HATA|HIBA|CHYBA|BŁĄD|ОШИБКА|エラー):\d{3}"
)


def is_error_value(cell: str) -> bool:
    """Return whether `cell` is a spreadsheet error value, such as #N/A, #WERT! or Err:502."""
    name = re.sub(r"[\s¡¿]", "", cell).upper()
    return name in _ERROR_NAMES or bool(_ERROR_PATTERN.fullmatch(name))


def is_uncalculated_formula(cell: str) -> bool:
    """Return whether `cell` is a formula without a result, from a workbook or a text file."""
    return cell == UNCALCULATED_FORMULA or bool(_FORMULA.fullmatch(cell))


def normalise_error(text: str) -> str:
    """Return text that `is_error_value` accepts, for an error-typed cell that displays `text`."""
    return text if is_error_value(text) else "#VALUE!"
