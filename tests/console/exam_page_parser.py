"""Helpers that parse the exam page's text and embedded JSON, and submit reviews."""

import html
import json
import re

from sqlalchemy import select

from ophtha_daemon.store.tables import Review
from tests.console.clients import BROWSER_HEADERS


def get_html(client, url):
    response = client.get(url, headers=BROWSER_HEADERS)
    assert response.status_code == 200, response.text
    return response.text


def get_page_text(client, url):
    """The page's text, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", get_html(client, url))).split())


def get_eye_data(client, url):
    """Return each eye's `data-content` JSON, by eye key."""
    eyes = map(json.loads, re.findall(r"data-content='(.*?)'", get_html(client, url)))
    return {eye["side"]: eye for eye in eyes}


def build_review(eye, outcome, **fields):
    identifiers = {"side": eye["side"], "image_ids": eye["imageIds"], "replaces": eye["replaces"]}
    return identifiers | {"outcome": outcome, "displayed_outcome": eye["result"]} | fields


def post_reviews(client, exam_id, *eye_reviews, purpose="clinical"):
    return client.post(f"/exams/{exam_id}/review", json={"eyes": eye_reviews, "purpose": purpose})


def save_review(client, url, **outcomes):
    """Open the page, and save an outcome for each eye key in `outcomes`."""
    eyes, exam_id = get_eye_data(client, url), re.search(r"\d+", url)[0]
    eye_reviews = (build_review(eyes[eye_key], outcome) for eye_key, outcome in outcomes.items())
    purpose = "labelling" if url.startswith("/label") else "clinical"
    response = post_reviews(client, exam_id, *eye_reviews, purpose=purpose)
    assert response.status_code == 204, response.text


def list_review_fields(harness, *fields):
    with harness.home.database.begin_read() as session:
        return [
            tuple(getattr(row, field) for field in fields)
            for row in session.scalars(select(Review).order_by(Review.id))
        ]
