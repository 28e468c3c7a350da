//! The body of a refusal: a template that is filled in without parsing or escaping.
//!
//! No placeholder needs escaping: budget names and request ids are held to plain characters, and the
//! rest is the gateway's own text.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};

use super::problem::{PROBLEM_JSON, own_response};
use super::{Problem, Verdict};
use crate::plan::{Claim, Plan};
use crate::policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Field {
    Constant(&'static str),
    Status,
    Detail,
    RequestId,
    Budget,
    RetryAfter,
    Violated,
}

const FIELDS: [(&str, Field); 9] = [
    ("type", Field::Constant("https://iana.org/assignments/http-problem-types#quota-exceeded")),
    ("title", Field::Constant("Too Many Requests")),
    ("status", Field::Status),
    ("detail", Field::Detail),
    ("code", Field::Constant("rate_limited")),
    ("request_id", Field::RequestId),
    ("budget", Field::Budget),
    ("retry_after", Field::RetryAfter),
    ("violated-policies", Field::Violated),
];

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Field(Field),
    /// The violated budgets as a JSON array.
    ViolatedList,
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    content_type: HeaderValue,
    pieces: Vec<Piece>,
}

impl Refusal {
    /// The default: a problem with every field.
    pub(crate) fn problem() -> Self {
        Self::json(&Self::placeholders().map(|name| (name, format!("{{{name}}}"))).collect(), PROBLEM_JSON)
    }

    pub(crate) fn text(body: &str, content_type: HeaderValue) -> Self {
        let mut refusal = Self { content_type, pieces: Vec::new() };
        refusal.push_template(body);
        refusal
    }

    pub(crate) fn json(body: &Value, content_type: HeaderValue) -> Self {
        let mut refusal = Self { content_type, pieces: Vec::new() };
        refusal.push_json(body);
        refusal
    }

    pub(crate) fn placeholders() -> impl Iterator<Item = &'static str> + Clone {
        FIELDS.iter().map(|(name, _)| *name)
    }

    /// Names in braces that look like placeholders and are not. Other braces are plain text.
    pub(crate) fn unknown_placeholders(text: &str) -> impl Iterator<Item = &str> {
        let names = text.split('{').skip(1).filter_map(|after| Some(after.split_once('}')?.0));
        let is_word = |name: &&str| {
            !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphabetic() || b"-_".contains(&c))
        };
        names.filter(is_word).filter(|name| field(name).is_none())
    }

    fn push_text(&mut self, text: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.pieces.push(Piece::Text(text.to_owned())),
        }
    }

    fn push_field(&mut self, field: Field) {
        match field {
            Field::Constant(text) => self.push_text(text),
            _ => self.pieces.push(Piece::Field(field)),
        }
    }

    fn push_template(&mut self, template: &str) {
        let mut parts = template.split('{');
        self.push_text(parts.next().unwrap_or_default());
        for part in parts {
            match part.split_once('}').and_then(|(name, rest)| Some((field(name)?, rest))) {
                Some((field, rest)) => {
                    self.push_field(field);
                    self.push_text(rest);
                }
                None => self.push_text(&format!("{{{part}")),
            }
        }
    }

    fn push_json(&mut self, value: &Value) {
        match value {
            // A value that is one placeholder keeps its type.
            Value::String(text) => {
                match text.strip_prefix('{').and_then(|text| field(text.strip_suffix('}')?)) {
                    Some(Field::Violated) => self.pieces.push(Piece::ViolatedList),
                    Some(number @ (Field::Status | Field::RetryAfter)) => self.push_field(number),
                    _ => self.push_template(&value.to_string()),
                }
            }
            Value::Array(items) => {
                self.push_members("[", items.iter().map(|item| (String::new(), item)), "]")
            }
            Value::Object(members) => {
                self.push_members(
                    "{",
                    members.iter().map(|(name, value)| (format!("{}:", json!(name)), value)),
                    "}",
                );
            }
            _ => self.push_text(&value.to_string()),
        }
    }

    fn push_members<'a>(
        &mut self,
        open: &str,
        members: impl Iterator<Item = (String, &'a Value)>,
        close: &str,
    ) {
        self.push_text(open);
        for (position, (label, value)) in members.enumerate() {
            self.push_text(if position == 0 { "" } else { "," });
            self.push_text(&label);
            self.push_json(value);
        }
        self.push_text(close);
    }
}

fn field(name: &str) -> Option<Field> {
    FIELDS.iter().find(|(known, _)| *known == name).map(|&(_, field)| field)
}

impl Policy {
    /// The 429 or 413 for a charged plan that did not pass, without its limit headers.
    /// `request_id` must be free of quotes, backslashes and markup.
    pub fn refusal(&self, plan: &Plan, request_id: &str) -> Option<Response<Bytes>> {
        match plan.verdict() {
            Verdict::Pass => None,
            Verdict::Refuse { claim, retry_after } => {
                let body = self.refusal_body(plan, &plan.claims[claim], retry_after, request_id);
                Some(own_response(StatusCode::TOO_MANY_REQUESTS, self.refusal.content_type.clone(), body))
            }
            Verdict::NeverFits { claim } => {
                let claim = &plan.claims[claim];
                let (name, cost, capacity) =
                    (self.budget_of(claim).name.as_str(), claim.cost, claim.capacity);
                let detail = format!(
                    "This request costs {cost}, and the budget {name} never holds more than {capacity}."
                );
                let problem = Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "cost_too_large", detail);
                Some(problem.with("budget", name).into_response(request_id))
            }
        }
    }

    fn refusal_body(&self, plan: &Plan, named: &Claim, retry_after: u64, request_id: &str) -> String {
        let mut number = itoa::Buffer::new();
        let seconds = number.format(retry_after);
        let write_violated = |body: &mut String, separator: &str| {
            let mut previous = None;
            for (_, claim) in plan.spent() {
                match previous.replace(claim.budget) {
                    Some(budget) if budget == claim.budget => continue,
                    Some(_) => body.push_str(separator),
                    None => {}
                }
                body.push_str(&self.budget_of(claim).name);
            }
        };
        let mut body = String::with_capacity(384);
        for piece in &self.refusal.pieces {
            match piece {
                Piece::Text(text) => body.push_str(text),
                Piece::Field(Field::Constant(text)) => body.push_str(text),
                Piece::Field(Field::Status) => body.push_str("429"),
                Piece::Field(Field::RequestId) => body.push_str(request_id),
                Piece::Field(Field::Budget) => body.push_str(&self.budget_of(named).name),
                Piece::Field(Field::RetryAfter) => body.push_str(seconds),
                Piece::Field(Field::Violated) => write_violated(&mut body, ", "),
                Piece::Field(Field::Detail) => {
                    let unit = if retry_after == 1 { " second." } else { " seconds." };
                    body.extend(["Too many requests. Try again in ", seconds, unit]);
                    if plan.subject(named).lacks_address() {
                        body.push_str(" The client address is missing from X-Forwarded-For, so all such requests share one budget.");
                    }
                }
                Piece::ViolatedList => {
                    body.push_str("[\"");
                    write_violated(&mut body, "\",\"");
                    body.push_str("\"]");
                }
            }
        }
        body
    }
}
