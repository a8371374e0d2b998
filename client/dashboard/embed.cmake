# Writes OUTPUT, a C++ source that defines PageFiles() with the bytes of every file under FOLDER.

file(GLOB_RECURSE names RELATIVE ${FOLDER} ${FOLDER}/*)
foreach(name IN LISTS names)
  file(READ ${FOLDER}/${name} digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
  string(APPEND entries "      {\"${name}\", \"${escaped}\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"client/dashboard/page_files.h\"

const gradwire::dashboard::Files& gradwire::dashboard::PageFiles() {
  using std::string_view_literals::operator\"\"sv;
  static const Files files = {
${entries}  };
  return files;
}
")
