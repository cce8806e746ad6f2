# shellcheck shell=bash
# Private conda environments, one per environment*.yml, shared by every checkout. Sourced by ./run.

cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}

say() { printf 'run: %s\n' "$*" >&2; }
die() {
  say "$*"
  exit 2
}

fetch_micromamba() {
  local url=https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64
  local answer=${LOCKSTEP_FETCH_MICROMAMBA:-}
  if [[ -z $answer && -t 0 ]]; then
    read -rp "No micromamba, mamba or conda found. Download micromamba into $cache/bin? [Y/n] " answer
    answer=${answer:-y}
  fi
  [[ $answer == [Yy1]* ]] ||
    die "install micromamba, mamba or conda, or set LOCKSTEP_FETCH_MICROMAMBA=1 to download micromamba"
  mkdir -p "$cache/bin"
  curl -fsSL "$url" -o "$cache/bin/micromamba.part" || die "could not download $url"
  chmod +x "$cache/bin/micromamba.part"
  mv "$cache/bin/micromamba.part" "$cache/bin/micromamba"
}

create_environment() {
  local file=$1 prefix=$2 tool
  tool=$(command -v micromamba "$cache/bin/micromamba" mamba conda | head -n 1) || true
  if [[ -z $tool ]]; then
    fetch_micromamba
    tool=$cache/bin/micromamba
  fi
  say "installing $(basename "$file") into $prefix (once)"
  rm -rf "$prefix"
  # The copy keeps the package manager's scratch files out of the checkout.
  cp "$file" "$prefix.yml"
  # The override lets the CUDA environment resolve on a host without a driver.
  CONDA_OVERRIDE_CUDA=13.0 "$tool" env create --yes --prefix "$prefix" --file "$prefix.yml" \
    >"$prefix.log" 2>&1 </dev/null || {
    tail -n 30 "$prefix.log" >&2
    die "installing $(basename "$file") failed; the whole log is $prefix.log"
  }
  touch "$prefix/.complete"
}

# Prints the prefix of environment cpu, cuda, lint, fuzz or package. Its name holds the file's checksum, so
# an edited file makes a new environment and older checkouts keep theirs.
environment_prefix() {
  local file=$1/environment-$2.yml
  [[ $2 != cpu ]] || file=$1/environment.yml
  local prefix
  prefix=$cache/envs/$2-$(grep -v '^ *#' "$file" | sha256sum | cut -c1-8)
  if [[ ! -e $prefix/.complete ]]; then
    mkdir -p "$cache/envs"
    (
      flock 9
      [[ -e $prefix/.complete ]] || create_environment "$file" "$prefix"
    ) 9>"$prefix.lock" || exit
  fi
  printf '%s\n' "$prefix"
}
