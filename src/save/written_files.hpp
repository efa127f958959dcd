#pragma once

#include "format/names.hpp"
#include "save/checkpoint_writer.hpp"

namespace stepkeep {

/// A scratch folder for what writers give, where they cannot write into a checkpoint's own.
class WrittenFiles {
 public:
  WrittenFiles(Disk disk, const Path& parent) : disk_(disk), folder_(parent / names::scratch()) {
    disk_.ensure_private_folder(folder_);
  }
  WrittenFiles(const WrittenFiles&) = delete;
  WrittenFiles& operator=(const WrittenFiles&) = delete;
  ~WrittenFiles() {
    best_effort([&] { disk_.remove_scratch(folder_); });
  }

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// Copies the files into `staged`, durably, and records them in `written`.
  void copy_into(const Path& staged, bool with_sha256, Contribution& written) const;

 private:
  Disk disk_;
  Path folder_;
};

}  // namespace stepkeep
