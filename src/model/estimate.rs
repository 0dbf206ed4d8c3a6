//! How fast a model would decode here, and which model to start with, before any is downloaded.

use std::fs;
use std::time::Duration;

use emelex_models::{Description, ModelRef, create_private_folder};

use super::Models;
use crate::Result;

/// The share of the memory's bandwidth that decoding is taken to reach.
const EFFICIENCY: f64 = 0.7;
/// Starting the operations of one token, which bounds small models on a fast card.
const TOKEN_OVERHEAD_SECONDS: f64 = 1e-3;
/// A measurement on a busy machine is too low, so none is kept for long.
const MEASUREMENT_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Each size of Qwen3.5, the best first, with its billions of parameters and those that a token uses.
const FIRST_MODELS: [(&str, f64, f64); 7] = [
    ("122B-A10B", 122.0, 10.0),
    ("27B", 27.0, 27.0),
    ("35B-A3B", 35.0, 3.0),
    ("9B", 9.0, 9.0),
    ("4B", 4.0, 4.0),
    ("2B", 2.0, 2.0),
    ("0.8B", 0.8, 0.8),
];
/// Four bits, and a scale and an offset for each 64 weights.
const BYTES_PER_BILLION: f64 = 4.5e9 / 8.0;
/// A download also holds an image encoder, and a load needs room for an agent's context.
const ROOM_FACTOR: f64 = 1.15;
const ROOM_BYTES: f64 = 1e9;
const USABLE_TOKENS_PER_SECOND: f64 = 10.0;

/// A model to start with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recommendation {
    /// Its name on the Hub.
    pub model: ModelRef,
    /// Roughly, the size of its language model's weights.
    pub weights_bytes: u64,
    /// See [`Models::decode_speed`].
    pub tokens_per_second: Option<f64>,
}

impl Models {
    /// Estimates the tokens a second of one stream at a short context, without speculation.
    ///
    /// The first call of a day takes a second or so, to time the processor's memory.
    pub fn decode_speed(&self, description: &Description) -> Option<f64> {
        let bytes = description.plan.footprint().weights_per_token;
        Some(tokens_per_second(bytes as f64, self.bandwidth()?))
    }

    /// The best size of Qwen3.5 that fits and decodes at a usable speed, or else the smallest if
    /// that fits. This needs no network.
    pub fn recommend(&self) -> Result<Option<Recommendation>> {
        let memory = self.emelex.hardware()?.backend().available_memory()?;
        Ok(first_model(memory.min(self.store.free_bytes()?), self.bandwidth()))
    }

    fn bandwidth(&self) -> Option<f64> {
        *self.bandwidth.get_or_init(|| {
            let hardware = self.emelex.hardware().ok()?;
            let folder = self.emelex.home().join("cache/bandwidth");
            let device = hardware.backend().describe();
            let path = folder.join(device.replace(|char: char| !char.is_alphanumeric(), "-"));
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            let kept = fs::read_to_string(&path).ok().and_then(|text| text.parse::<u64>().ok());
            if let Some(kept) = kept.filter(|_| age().is_some_and(|age| age < MEASUREMENT_LIFE)) {
                return Some(kept as f64);
            }
            let measured = hardware.bandwidth()?;
            // A home that cannot be written to only costs the time again.
            let _ =
                create_private_folder(&folder).map(|()| fs::write(path, format!("{measured:.0}")));
            Some(measured)
        })
    }
}

fn tokens_per_second(bytes_per_token: f64, bandwidth: f64) -> f64 {
    1.0 / (bytes_per_token / (EFFICIENCY * bandwidth) + TOKEN_OVERHEAD_SECONDS)
}

fn first_model(room: u64, bandwidth: Option<f64>) -> Option<Recommendation> {
    let mut smallest = None;
    for (size, all, used) in FIRST_MODELS {
        let weights = all * BYTES_PER_BILLION;
        if weights * ROOM_FACTOR + ROOM_BYTES > room as f64 {
            continue;
        }
        let speed = bandwidth.map(|rate| tokens_per_second(used * BYTES_PER_BILLION, rate));
        smallest = Some(Recommendation {
            model: ModelRef::parse(&format!("mlx-community/Qwen3.5-{size}-4bit")).ok()?,
            weights_bytes: weights as u64,
            tokens_per_second: speed,
        });
        if speed.is_none_or(|speed| speed >= USABLE_TOKENS_PER_SECOND) {
            break;
        }
    }
    smallest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_model_is_the_best_that_fits_and_is_not_too_slow() {
        for (gigabytes, bandwidth, size) in [
            (100, 3000e9, Some("122B-A10B")),
            (24, 1000e9, Some("27B")),
            (60, 80e9, Some("35B-A3B")),
            (12, 120e9, Some("9B")),
            (12, 50e9, Some("4B")),
            (12, 1e9, Some("0.8B")),
            (1, 50e9, None),
        ] {
            let found = first_model(gigabytes * 1_000_000_000, Some(bandwidth));
            let name = size.map(|size| format!("mlx-community/Qwen3.5-{size}-4bit"));
            assert_eq!(found.map(|found| found.model.to_string()), name);
        }
    }
}
