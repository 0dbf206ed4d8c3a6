//! What a run is asked to do: a sentence, a document, or a paper on arXiv.

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use emelex_agent::{Url, http_client};
use regex::Regex;

use crate::{Error, Result};

const MAX_BYTES: u64 = 64 << 20;
const MAX_INCLUDED_FILES: usize = 500;
const MAX_REDIRECTS: usize = 5;
const DOCUMENT_EXTENSIONS: [&str; 6] = ["markdown", "md", "pdf", "rst", "tex", "txt"];

static ARXIV_ID: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)(?:^(?:arxiv:)?|arxiv:\s*|arxiv\.org/(?:abs|pdf)/)([0-9]{4}\.[0-9]{4,5}|[a-z-]+(?:\.[a-z]{2})?/[0-9]{7})(v[0-9]+)?",
    )
});
static TEX_COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)(^|[^\\])%.*$"));
static TEX_INPUT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\\(?:input|include|subfile)\{([^}]+)\}"));

#[expect(clippy::unwrap_used, reason = "the patterns are constants, and the tests use each")]
fn pattern(text: &str) -> Regex {
    Regex::new(text).unwrap()
}

/// A request as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// The file that it came from, if any.
    pub file: Option<String>,
    /// All of it.
    pub text: String,
}

impl Source {
    /// A request that is its own text.
    pub fn text(text: impl Into<String>) -> Self {
        Self { file: None, text: text.into() }
    }

    /// The file that `argument` names, or else `argument` itself. A lone word that looks like a path
    /// and names no file is an error.
    pub fn of_argument(argument: &str) -> Result<Self> {
        let path = Path::new(argument);
        let has_extension =
            |known: &&str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(known));
        let is_word = !argument.contains(char::is_whitespace) && !ARXIV_ID.is_match(argument);
        if path.exists() && !path.is_dir() {
            Self::read(path)
        } else if is_word
            && (argument.contains('/') || path.extension().is_some_and(|it| !it.is_empty()))
            || argument.starts_with(['.', '/', '~'])
                && DOCUMENT_EXTENSIONS.iter().any(has_extension)
        {
            Err(Error::NoSuchFile(argument.into()))
        } else {
            Ok(Self::text(argument))
        }
    }

    /// Reads text, Markdown, TeX with the files that it includes, or a PDF.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut text =
            read(path).map_err(|problem| Error::Source { name: name.clone(), problem })?;
        if path.extension().is_some_and(|it| it == "tex") {
            let folder = path.canonicalize()?.with_file_name("");
            text = expand_tex(&text, &folder, &mut Vec::new());
        }
        Ok(Self { file: Some(name), text })
    }

    /// What stands for the request in a commit message or a report.
    pub(crate) fn title(&self) -> String {
        let first_line = self.text.trim().lines().next().unwrap_or_default();
        self.file.as_deref().unwrap_or(first_line).chars().take(120).collect()
    }

    /// The papers that a sentence names. A document's are its references, and are not fetched.
    pub(crate) fn arxiv_ids(&self) -> Vec<String> {
        let is_short = self.file.is_none() || self.text.len() < 2000;
        let found = ARXIV_ID.captures_iter(if is_short { self.text.trim() } else { "" });
        let mut ids: Vec<_> = found
            .map(|it| format!("{}{}", &it[1], it.get(2).map_or("", |it| it.as_str())))
            .collect();
        ids.sort();
        ids.dedup();
        ids
    }
}

/// The text of a paper's PDF.
pub(crate) async fn fetch_arxiv(server: &Url, id: &str) -> Result<String> {
    let fetch = async {
        let client = http_client().read_timeout(Duration::from_secs(60)).build()?;
        let mut address = server.join(&format!("pdf/{id}"))?;
        for _ in 0..MAX_REDIRECTS {
            let mut response = client.get(address.clone()).send().await?.error_for_status()?;
            if let Some(next) = response.headers().get("location") {
                address = address.join(next.to_str()?)?;
                continue;
            }
            let mut bytes = Vec::new();
            while let Some(chunk) =
                response.chunk().await?.filter(|_| bytes.len() as u64 <= MAX_BYTES)
            {
                bytes.extend(chunk);
            }
            return Ok(if bytes.starts_with(b"%PDF-") {
                decode(bytes)?
            } else {
                Err("the answer is not a PDF")?
            });
        }
        Err::<_, emelex_agent::BoxError>("there were too many redirects".into())
    };
    let problem =
        |error| format!("{error}; download the paper elsewhere, and name its file instead");
    fetch
        .await
        .map_err(|error| Error::Source { name: format!("arXiv:{id}"), problem: problem(error) })
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    Ok(decode(bytes)?)
}

fn decode(bytes: Vec<u8>) -> Result<String, &'static str> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err("it is larger than 64 MiB");
    }
    let is_pdf = bytes.starts_with(b"%PDF-");
    let text = if is_pdf {
        // The library panics on some fonts.
        let text = std::panic::catch_unwind(|| pdf_extract::extract_text_from_mem(&bytes).ok());
        text.ok()
            .flatten()
            .ok_or("this PDF's text cannot be extracted; convert it with pdftotext")?
    } else {
        String::from_utf8(bytes)
            .ok()
            .filter(|it| !it.contains('\0'))
            .ok_or("it is not UTF-8 text; save it as UTF-8")?
    };
    match text.trim_start_matches('\u{feff}').trim() {
        "" if is_pdf => Err("this PDF has no text, only pictures of it; run it through OCR first"),
        "" => Err("it is empty"),
        text => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
    }
}

/// Drops comments, and puts in the TeX files beneath `folder` that are included, each once.
fn expand_tex(text: &str, folder: &Path, seen: &mut Vec<std::path::PathBuf>) -> String {
    let text = TEX_COMMENT.replace_all(text, "$1");
    let include = |found: &regex::Captures| {
        let name = found[1].trim().trim_end_matches(".tex");
        let path = folder.join(format!("{name}.tex")).canonicalize().ok();
        let path = path.filter(|it| {
            it.starts_with(folder) && !seen.contains(it) && seen.len() < MAX_INCLUDED_FILES
        });
        seen.extend(path.clone());
        path.and_then(|path| read(&path).ok())
            .map_or(found[0].to_owned(), |text| expand_tex(&text, folder, seen))
    };
    TEX_INPUT.replace_all(&text, include).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_file_is_no_prompt() {
        for word in ["gaol.md", "notes/goal", "./my paper.pdf"] {
            assert!(matches!(Source::of_argument(word), Err(Error::NoSuchFile(_))), "{word}");
        }
        for prompt in ["fix it in main.py", "continue", "go.", "2401.01234", "cond-mat/0102536"] {
            assert_eq!(Source::of_argument(prompt).unwrap(), Source::text(prompt));
        }
    }

    #[test]
    fn arxiv_ids_are_found_in_their_usual_spellings() {
        let text = "Figure 2 of arXiv: 2401.01234v2, https://arxiv.org/abs/hep-th/9901001 and T = 1234.5678";
        assert_eq!(Source::text(text).arxiv_ids(), ["2401.01234v2", "hep-th/9901001"]);
    }

    #[test]
    fn tex_brings_its_own_parts_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("paper")).unwrap();
        for (name, text) in [
            ("paper/main.tex", "\u{feff}5\\% % aside\r\n\\input{part}\\input{../private}"),
            ("paper/part.tex", "Methods\\include{part.tex}"),
            ("private.tex", "hidden"),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let text = Source::read(&folder.path().join("paper/main.tex")).unwrap().text;
        assert_eq!(text, "5\\% \nMethods\\include{part.tex}\\input{../private}");
    }
}
