//! The Jinja environment that `transformers` gives to templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::{Map, Value as Json};

use super::{Ending, python};
use crate::escape::Escaper;
use crate::{Error, Result};

const DEFAULT: &str = "default";
const FOR_TOOLS: &str = "tool_use";
/// The largest published templates have about 50 kB.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// One unit pays for an instruction or for 64 new bytes, so no render allocates much over 1 GB.
const MAX_FUEL: u64 = 1 << 24;

pub(super) struct Jinja {
    environment: Environment<'static>,
    source: String,
}

impl Jinja {
    pub fn new(
        default: &str,
        for_tools: Option<&str>,
        named_tokens: Map<String, Json>,
    ) -> Result<Self> {
        let source = [default, for_tools.unwrap_or_default()].concat();
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template(format!(
                "it has {} bytes, and the limit is {MAX_SOURCE_BYTES}",
                source.len()
            )));
        }
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .map_err(failure)?,
        );
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            // These print their arguments without counting the bytes.
            if matches!(method, "join" | "format") {
                arguments.iter().try_for_each(|argument| python::str(argument).map(drop))?;
            }
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        });
        environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
        environment.add_filter("string", |value: &Value| python::str(value).map(String::from));
        environment.add_filter("tojson", python::tojson);
        environment.add_test("iterable", is_collection);
        environment.add_test("sequence", is_collection);
        environment
            .add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        for (name, spelling) in named_tokens {
            environment.add_global(name, Value::from(Serde(spelling)));
        }
        for (name, source) in
            [(DEFAULT, default)].into_iter().chain(for_tools.map(|source| (FOR_TOOLS, source)))
        {
            environment.add_template_owned(name, prepare(source)).map_err(failure)?;
        }
        Ok(Self { environment, source })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(
        &self,
        mut context: Json,
        ending: Ending,
        escaper: Option<&Escaper>,
    ) -> Result<String> {
        context["add_generation_prompt"] = (ending == Ending::GenerationPrompt).into();
        let messages = context["messages"].as_array().map_or(0, Vec::len) as u64;
        let mut values = 0;
        let converted = convert(&context, escaper, &mut values);

        // Templates come from strangers, so work is bounded. Some scan all messages for each one.
        let mut environment = self.environment.clone();
        environment
            .set_fuel(Some(MAX_FUEL.min(200_000 + 2_000 * values + 100 * messages * messages)));
        let for_tools =
            environment.get_template(FOR_TOOLS).ok().filter(|_| !context["tools"].is_null());
        for_tools
            .map_or_else(|| environment.get_template(DEFAULT), Ok)
            .and_then(|template| template.render(converted))
            .map_err(failure)
    }
}

fn convert(json: &Json, escaper: Option<&Escaper>, values: &mut u64) -> Value {
    *values += 1;
    let text = |text: &str| {
        escaper.map_or_else(|| text.into(), |escaper| Value::from(escaper.escape(text)))
    };
    match json {
        Json::String(string) => {
            // Copying text costs fuel too, so a long one counts as many values.
            *values += string.len() as u64 / 512;
            text(string)
        }
        Json::Array(items) => {
            items.iter().map(|item| convert(item, escaper, values)).collect::<Vec<_>>().into()
        }
        Json::Object(fields) => Value::from_pairs(
            fields.iter().map(|(key, field)| (text(key), convert(field, escaper, values))),
        ),
        scalar => Serde(scalar).into(),
    }
}

/// Python's Jinja reads every line ending as `\n`. `generation` blocks only mark training targets.
fn prepare(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let pieces = source.split_inclusive("{%").map(|piece| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        if matches!(tag, Some("generation" | "endgeneration")) {
            piece.replacen("generation", "with", 1)
        } else {
            piece.into()
        }
    });
    pieces.collect()
}

/// In Python, strings and mappings are sequences too, and `None` is not iterable.
fn is_collection(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::Undefined
            | ValueKind::String
            | ValueKind::Seq
            | ValueKind::Map
            | ValueKind::Iterable
    )
}

pub(super) fn invalid(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

pub(super) fn failure(error: minijinja::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => {
            "it takes far more steps than a template should; choose another model".into()
        }
        kind => error.detail().map_or_else(|| kind.to_string(), Into::into),
    };
    Error::Template(match error.line() {
        Some(line) => format!("{cause} (line {line})"),
        None => cause,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    #[test]
    fn a_long_message_is_not_taken_for_a_runaway_template() {
        let source = "{{ '<' + messages[0].content + '>' + '\n' + '.' }}";
        let context = json!({"messages": [{"content": "x".repeat(16 << 20)}]});
        let jinja = Jinja::new(source, None, Map::new()).unwrap();
        assert_eq!(jinja.render(context, Ending::LastMessage, None).unwrap().len(), (16 << 20) + 4);
    }
}
