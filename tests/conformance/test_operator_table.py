from operator_table import PAGE, page


def test_the_page_of_operators_is_current():
    assert PAGE.read_text() == page(), (
        "run: PYTHONPATH=tests/support python scripts/operator_table.py"
    )
