//! Typed, bounded access to a model's settings.

use emelex_plan::Activation;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Far above any real vocabulary or width, and low enough that products of sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = 1 << 20;

/// The most layers, or experts in a layer.
const MAX_REPEATS: usize = 2048;

/// A JSON object in which null means absent.
#[derive(Clone, Default)]
pub(crate) struct Config(Map<String, Value>);

impl Config {
    /// These settings, with those of `top` in their place where it has any.
    pub fn with(mut self, top: &Value) -> Self {
        self.0.extend(
            top.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())),
        );
        self
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub fn has(&self, key: &str) -> bool {
        !self.get(key).is_null()
    }

    /// `read(key)` if the setting is there.
    pub fn optional<'a, T>(
        &'a self,
        key: &str,
        read: fn(&'a Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.has(key).then(|| read(self, key)).transpose()
    }

    fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T> {
        match self.get(key) {
            Value::Null => Err(Error::config(key, "is missing")),
            value => convert(value)
                .ok_or_else(|| Error::config(key, format!("must be {expected}, not {value}"))),
        }
    }

    fn whole(&self, key: &str, least: usize, most: usize) -> Result<usize> {
        self.read(key, &format!("a whole number from {least} to {most}"), |value| {
            whole(value, least, most)
        })
    }

    /// A width or a count of at least one.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.whole(key, 1, MAX_SIZE)
    }

    /// A size that is zero when absent.
    pub fn count(&self, key: &str) -> Result<usize> {
        if self.has(key) { self.whole(key, 0, MAX_SIZE) } else { Ok(0) }
    }

    /// A number of layers or experts.
    pub fn repeats(&self, key: &str) -> Result<usize> {
        self.whole(key, 1, MAX_REPEATS)
    }

    /// A number of positions.
    pub fn length(&self, key: &str) -> Result<usize> {
        self.whole(key, 1, u32::MAX as usize)
    }

    pub fn number(&self, key: &str) -> Result<f32> {
        self.read(key, "a number", |value| {
            Some(value.as_f64()? as f32).filter(|number| number.is_finite())
        })
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        self.read(key, "a number above zero", |value| {
            Some(value.as_f64()? as f32).filter(|number| number.is_finite() && *number > 0.0)
        })
    }

    /// A bound of which zero, like absence, means none.
    pub fn cap(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.optional(key, Self::number)?.filter(|cap| *cap > 0.0))
    }

    /// A switch that is off when absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        if self.has(key) { self.read(key, "true or false", Value::as_bool) } else { Ok(false) }
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        self.read(key, "a name", Value::as_str)
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.text(key)? {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            "relu2" => Ok(Activation::ReluSquared),
            other => Err(Error::unsupported_setting(key, other)),
        }
    }

    /// A list of exactly `len` items.
    pub fn list<'a, T>(
        &'a self,
        key: &str,
        len: usize,
        item: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        let items = |value: &'a Value| {
            value.as_array().filter(|items| items.len() == len)?.iter().map(&item).collect()
        };
        self.read(key, &format!("a list of {len} valid items"), items)
    }

    pub fn sizes(&self, key: &str, len: usize) -> Result<Vec<usize>> {
        self.list(key, len, |value| whole(value, 1, MAX_SIZE))
    }

    pub fn layers(&self) -> Result<usize> {
        self.repeats("num_hidden_layers")
    }

    /// For each layer, whether the list `key` calls it `special` rather than `usual`. Without the
    /// list, `default` decides.
    pub fn layers_of_kind(
        &self,
        key: &str,
        [special, usual]: [&str; 2],
        default: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        if !self.has(key) {
            return Ok((0..self.layers()?).map(default).collect());
        }
        let kinds = self.list(key, self.layers()?, Value::as_str)?;
        match kinds.iter().find(|kind| ![special, usual].contains(kind)) {
            Some(&unknown) => Err(Error::unsupported_setting(key, unknown)),
            None => Ok(kinds.iter().map(|kind| *kind == special).collect()),
        }
    }

    /// Each layer's attention window. Without `layer_types`, `slides` says which layers have one.
    pub fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let sliding =
            self.layers_of_kind("layer_types", ["sliding_attention", "full_attention"], slides)?;
        sliding
            .into_iter()
            .map(|slides| slides.then(|| self.length("sliding_window")).transpose())
            .collect()
    }

    /// Refuses a setting that is present and is none of `supported`.
    pub fn allow_only(&self, key: &str, supported: &[Value]) -> Result<()> {
        if self.has(key) && !supported.contains(self.get(key)) {
            return Err(Error::unsupported_setting(key, self.get(key).clone()));
        }
        Ok(())
    }
}

fn whole(value: &Value, least: usize, most: usize) -> Option<usize> {
    let number = value
        .as_f64()
        .filter(|number| number.fract() == 0.0 && (least as f64..=most as f64).contains(number))?;
    Some(number as usize)
}
