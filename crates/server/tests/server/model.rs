//! A model that says what its prompt tells it to: the nth `«…»` in its nth turn.
//!
//! In a script, `{result}` stands for the last tool result.

use std::io::{Read, Write};
use std::sync::{Arc, LazyLock, RwLock};

use emelex_engine::{Engine, Settings};
use emelex_plan::format::random_matrix;
use emelex_plan::host::{Chunk, HostProgram, Machine};
use emelex_plan::{Error, Float, Format, Limits, Linear, Op, PlanBuilder, Result};
use emelex_prompt::Codec;

use crate::vocabulary::{self, END};

/// A prompt with this token breaks the device.
pub const POISON: u32 = 7;
const VOCABULARY: usize = 262;
/// The token that opens a call.
const SECOND_CHOICE: usize = 260;
const OPENING: &str = "<|im_start|>assistant\n";

static CODEC: LazyLock<Arc<Codec>> = LazyLock::new(|| Arc::new(vocabulary::codec()));

/// While a test holds this for writing, no step runs.
pub type Gate = Arc<RwLock<()>>;

struct Scripted {
    gate: Gate,
    logits: Vec<f32>,
}

pub fn start(gate: Gate, context: usize, queue: usize) -> Engine {
    let matrix = || random_matrix(VOCABULARY, 16, Format::Dense(Float::F32), 1, 1.0).unwrap();
    let mut builder = PlanBuilder::default();
    let input = builder.push(Op::Embed { table: matrix() }).unwrap();
    builder.push(Op::Linear { input, linear: Linear { weight: matrix(), bias: None } }).unwrap();
    let plan = builder.finish().unwrap();
    let limits = Limits { step_tokens: 2048, step_outputs: 4, context, paranoid: false };
    let program = HostProgram::new(Scripted { gate, logits: Vec::new() }, &plan, &limits);
    let mut settings = Settings::new(&plan, limits, u64::MAX);
    settings.queue = queue;
    Engine::start(Box::new(program), Some(CODEC.clone()), settings).unwrap()
}

fn next_token(tokens: &[u32]) -> u32 {
    let tokenizer = CODEC.tokenizer();
    let mut bytes = Vec::new();
    for &token in tokens {
        match u8::try_from(token) {
            Ok(byte) => bytes.push(byte),
            Err(_) => bytes.extend(tokenizer.bytes(token)),
        }
    }
    let text = String::from_utf8_lossy(&bytes);
    let start = text.rfind(OPENING).map_or(0, |at| at + OPENING.len());
    let history = &text[..start];
    let turn = history.matches(OPENING).count().saturating_sub(1);
    let script = history.split('«').nth(turn + 1).and_then(|rest| rest.split('»').next());
    let result =
        history.rsplit("<|im_start|>tool\n").next().and_then(|rest| rest.split(END).next());
    let mut reply = script.unwrap_or("").replace("{result}", result.unwrap_or(""));
    let written = &bytes[start..];
    if written.starts_with(b"<think>\n") && !reply.starts_with("<think>") {
        reply.insert_str(0, "<think>\n</think>");
    }
    let rest = reply.as_bytes().get(written.len()..).unwrap_or_default();
    let control = |token: &u32| rest.starts_with(&tokenizer.bytes(*token));
    let control = (256..VOCABULARY as u32).find(control);
    control.or(rest.first().map(|&byte| byte.into())).unwrap_or(tokenizer.added_token(END).unwrap())
}

impl Machine for Scripted {
    type State = Vec<u32>;
    const STATE_TAG: &'static str = "script";

    fn run(&mut self, chunks: &mut [Chunk<'_, Vec<u32>>]) -> Result<&[f32]> {
        drop(self.gate.read());
        self.logits.clear();
        for Chunk { state, tokens, outputs, .. } in chunks {
            if tokens.contains(&POISON) {
                return Err(Error::Device("the device is lost".into()));
            }
            state.extend(*tokens);
            for length in state.len() + 1 - *outputs..=state.len() {
                let row = self.logits.len();
                self.logits.resize(row + VOCABULARY, -25.0);
                self.logits[row + SECOND_CHOICE] = -20.0;
                self.logits[row + next_token(&state[..length]) as usize] = 0.0;
            }
        }
        Ok(&self.logits)
    }

    fn truncate(&mut self, state: &mut Vec<u32>, length: usize) -> Result<()> {
        state.truncate(length);
        Ok(())
    }

    fn export(&self, _: &Vec<u32>, _: usize, _: &mut dyn Write) -> Result<()> {
        unreachable!("there is no cache folder")
    }

    fn import(&mut self, _: usize, _: &mut dyn Read) -> Result<Vec<u32>> {
        unreachable!("there is no cache folder")
    }
}
